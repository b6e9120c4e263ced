"""Cutting a plane into the tiles that a kernel holds in registers."""

import itertools
from dataclasses import replace
from typing import Any

from prunery_runtime.engine.planning.calls import Call, Part
from prunery_runtime.engine.target import Target


def tiled(call: Call, target: Target) -> Part:
    """A call over the bytes `first` to `last` of a plane, as one call for each width of tile.

    Tables do not depend on this, so one set of them can serve several instruction sets.
    """
    kernel: Any = call.kernel
    if "last" not in call.arguments:
        return [call]
    start, size, calls = int(call.arguments["first"]), target.vector_bytes, []
    vectors, widest = -(-(int(call.arguments["last"]) - start) // size), kernel.widest(target)
    for width, run in itertools.groupby(even_shares(vectors, -(-vectors // widest))):
        stop = start + size * width * len(list(run))
        span = {"first": start, "last": stop}
        calls.append(Call(replace(kernel, vectors=width), call.arguments | span))
        start = stop
    return calls


def even_shares(total: int, count: int) -> list[int]:
    return [total // count + (share < total % count) for share in range(count)]
