"""The calls of self-attention. Threads take whole heads."""

import math

import numpy as np

from prunery_runtime.engine.kernels.attention import CHANNEL, KEYS_AT_ONCE, AttentionKernel
from prunery_runtime.engine.lowering.steps import Attention, Step
from prunery_runtime.engine.planning.calls import Call, Part, Planner, records
from prunery_runtime.engine.target import LINE

# No instruction set's tile of queries is wider.
_TILE_BYTES = 3 * LINE


def scores_bytes(step: Step) -> int:
    return (step.geometry.width + KEYS_AT_ONCE) * _TILE_BYTES


def attention_calls(planner: Planner, step: Attention, threads: int) -> list[Part]:
    offsets, geometry = planner.memory.offsets, step.geometry
    planes = {name: offsets[getattr(step, name)] for name in CHANNEL.names or ()}
    heads = records(CHANNEL, len(step.out), **planes).reshape(step.heads, -1)
    kernel = AttentionKernel(math.gcd(heads.shape[1], 4), 0)
    shared = {"head_bytes": heads[0].nbytes, "token_bytes": geometry.extent, "scale": step.scale}
    shared |= {"first": 0, "last": geometry.extent, "mask": planner.mask(geometry)}
    parts = []
    for number, share in enumerate(np.array_split(heads, min(threads, step.heads))):
        start, end = planner.store(share.ravel())
        scores = planner.memory.scratch[int(step.out[0])] + number * scores_bytes(step)
        parts.append([Call(kernel, shared | {"rows": start, "end": end, "scores": scores})])
    return parts
