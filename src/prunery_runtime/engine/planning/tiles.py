"""Cutting a step into the shares of threads, and the tiles that a kernel holds in registers."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from prunery_runtime.engine.lowering.steps import Sums
from prunery_runtime.engine.planning.calls import Call, Part
from prunery_runtime.engine.target import LINE, Target

_LEAST_VECTORS_FOR_A_THREAD = 6


def tiled(call: Call, target: Target) -> Part:
    """A call over the bytes `first` to `last` of a plane, as one call for each width of tile.

    The kernel says how many `vectors` its `widest` tile has, and how many bytes one `covers`.
    Tables do not depend on this, so one set of them can serve several instruction sets.
    """
    kernel: Any = call.kernel
    if "last" not in call.arguments:
        return [call]
    start, size, calls = int(call.arguments["first"]), kernel.covers(target), []
    vectors, widest = -(-(int(call.arguments["last"]) - start) // size), kernel.widest(target)
    for width, run in itertools.groupby(even_shares(vectors, -(-vectors // widest))):
        stop = start + size * width * len(list(run))
        span = {"first": start, "last": stop}
        calls.append(Call(replace(kernel, vectors=width), call.arguments | span))
        start = stop
    return calls


def thread_shares(
    step: Sums, threads: int, rows: int, vector_bytes: int
) -> list[tuple[Sums, list[tuple[int, int]]]]:
    """Pieces of the step, in multiples of `rows`, each with the bytes of the plane that its threads
    take. Threads that share by position keep their activations in their own caches."""
    geometry = step.geometry
    if geometry.vectors(vector_bytes) < _LEAST_VECTORS_FOR_A_THREAD * threads:
        return [(piece, [(0, geometry.extent)]) for piece in row_shares(step, threads, rows)]
    # In whole cache lines, which two threads would otherwise fight over.
    ends = itertools.accumulate(even_shares(geometry.vectors(LINE), threads), initial=0)
    spans = [(LINE * a, min(LINE * b, geometry.extent)) for a, b in itertools.pairwise(ends)]
    return [(step, spans)]


def row_shares(step: Sums, threads: int, rows: int) -> list[Sums]:
    if threads == 1:
        return [step]
    work = np.cumsum(step.matrix.row_counts + 4)
    cuts = np.searchsorted(work, work[-1] * np.arange(1, threads) / threads) // rows * rows
    return [step.select(piece) for piece in np.split(np.arange(len(work)), cuts) if len(piece)]


def even_shares(total: int, count: int) -> list[int]:
    return [total // count + (share < total % count) for share in range(count)]
