"""The planned program: calls, tables and offsets, ready to run or to write out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prunery_runtime.allocator import return_freed_memory
from prunery_runtime.engine.kernels.builder import Kernel
from prunery_runtime.engine.lowering.matrices import CodedMatrix
from prunery_runtime.engine.lowering.steps import (
    Attention,
    FromPlanes,
    Interleave,
    Lowered,
    Step,
    Sums,
)
from prunery_runtime.engine.planning.attention_calls import attention_calls, scores_bytes
from prunery_runtime.engine.planning.calls import Part, Planner
from prunery_runtime.engine.planning.dense_calls import (
    depthwise_calls,
    dot_calls,
    inputs_bytes,
    linear_calls,
    panel_bytes,
)
from prunery_runtime.engine.planning.memory import Memory, plan_memory
from prunery_runtime.engine.planning.plane_calls import plane_calls
from prunery_runtime.engine.planning.sums_calls import sums_calls
from prunery_runtime.engine.planning.tiles import tiled
from prunery_runtime.engine.target import Target

# About ten microseconds; less than this is not worth handing to another thread.
_LEAST_WORK_FOR_A_THREAD = 20_000
_PRODUCTS_IN_AN_OPERATION = {"linear": 16, "dot": 2}


@dataclass(frozen=True)
class Program:
    """The caller writes an image's floats at `input` in a zeroed arena, makes each step's
    `tiled` calls, and finds the logits at `output`. `work` is roughly its vector operations.

    A program for several `images` takes them in turn through its first `front` steps, and gives
    their logits side by side.
    """

    target: Target
    steps: list[list[Part]]
    labels: list[dict[str, str | int]]
    tables: np.ndarray
    arena_bytes: int
    input: slice
    output: slice
    work: int
    images: int
    front: int

    def tiled(self, target: Target) -> list[list[Part]]:
        return [
            [[c for call in part for c in tiled(call, target)] for part in s] for s in self.steps
        ]

    def kernels(self) -> list[Kernel]:
        parts = (part for step in self.tiled(self.target) for part in step)
        return list({call.kernel: 0 for part in parts for call in part})


def plan(lowered: Lowered, target: Target, threads: int, memory: Memory | None = None) -> Program:
    """This empties `lowered`, so that each step's weights go as soon as its tables are made."""
    rooms = [scratch_bytes(s) * _threads_for(s, target, threads) for s in lowered.steps]
    memory = memory or plan_memory(lowered, rooms)
    ends = ends_of(lowered, memory)
    del lowered.steps[0]
    images = lowered.steps[-1].geometry.images
    front = max((n for n, s in enumerate(lowered.steps, 1) if isinstance(s, Interleave)), default=0)
    planner, steps, labels, total = planner_for(lowered, memory, target), [], [], 0
    while lowered.steps:
        step = lowered.steps.pop(0)
        steps.append(calls_of(planner, step, _threads_for(step, target, threads)))
        labels.append(_label(step))
        total += _work(step, target)
    # The weights leave holes between the tables, as large again.
    return_freed_memory()
    tables = planner.join_tables()
    return_freed_memory()
    return Program(planner.target, steps, labels, tables, memory.size, *ends, total, images, front)


def ends_of(lowered: Lowered, memory: Memory) -> tuple[slice, slice]:
    """The bytes of the input and of the output."""
    first, last = (
        slice(start := int(memory.offsets[s.out[0]]), start + len(s.out) * s.geometry.stride)
        for s in (lowered.steps[0], lowered.steps[-1])
    )
    return first, last


def planner_for(lowered: Lowered, memory: Memory, target: Target, cached: bool = True) -> Planner:
    scales = np.ones(lowered.plane_count, np.float32) if lowered.scales is None else lowered.scales
    # Rounding to int16 would turn a difference in a float's last bit into a whole step.
    return Planner(memory, scales, replace(target, fuses=lowered.scales is None), cached)


_CALLS: dict[str, Callable[[Planner, Any, int], list[Part]]] = {
    "sparse": sums_calls,
    "dense": sums_calls,
    "depthwise": depthwise_calls,
    "dot": dot_calls,
    "linear": linear_calls,
    "attention": attention_calls,
}
_SCRATCH_BYTES: dict[str, Callable[[Any], int]] = {
    "dot": panel_bytes,
    "linear": inputs_bytes,
    "attention": scores_bytes,
}


def calls_of(planner: Planner, step: Step, threads: int) -> list[Part]:
    return _CALLS.get(step.kernel, plane_calls)(planner, step, threads)


def scratch_bytes(step: Step) -> int:
    """The room that each of a step's threads needs beside the planes."""
    return _SCRATCH_BYTES[step.kernel](step) if step.kernel in _SCRATCH_BYTES else 0


def _threads_for(step: Step, target: Target, threads: int) -> int:
    most = step.heads if isinstance(step, Attention) else threads
    return max(1, min(threads, most, _work(step, target) // _LEAST_WORK_FOR_A_THREAD))


def _products(step: Step) -> int:
    """For each pixel."""
    if isinstance(step, Attention):
        return 2 * len(step.out) * step.geometry.width
    return step.matrix.values.size if isinstance(step, Sums) else 0


def _work(step: Step, target: Target) -> int:
    largest = step.source_geometry if isinstance(step, FromPlanes) else step.geometry
    products = _products(step) // _PRODUCTS_IN_AN_OPERATION.get(step.kernel, 1)
    return (products + 4 * len(step.out)) * largest.vectors(target.vector_bytes)


def _label(step: Step) -> dict[str, str | int]:
    number = step.geometry.number.name
    if isinstance(step, Sums) and isinstance(step.matrix, CodedMatrix):
        number = "int8" if step.kernel == "dot" and step.matrix.largest < 256 else number
    macs = _products(step) * step.geometry.height * step.geometry.width
    label = {"layer": step.name, "kernel": step.kernel, "number": number}
    return {**label, "channels": len(step.out), "macs": macs}
