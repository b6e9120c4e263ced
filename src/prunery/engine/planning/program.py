"""The planned program: calls, tables and offsets, ready to run or to write out."""

from dataclasses import dataclass, replace

import numpy as np

from prunery.allocator import return_freed_memory
from prunery.engine.kernels.builder import Kernel
from prunery.engine.lowering.matrices import DenseMatrix
from prunery.engine.lowering.steps import FromPlanes, Lowered, Step, Sums
from prunery.engine.planning.calls import Part, Planner
from prunery.engine.planning.memory import plan_memory
from prunery.engine.planning.plane_calls import plane_calls
from prunery.engine.planning.sums_calls import sums_calls
from prunery.engine.target import Target

# About ten microseconds; less than this is not worth handing to another thread.
_LEAST_WORK_FOR_A_THREAD = 20_000


@dataclass(frozen=True)
class Program:
    """The caller writes an image's floats at `input` in a zeroed arena, makes the calls of each
    step, and finds the logits at `output`. `work` is roughly its vector operations."""

    target: Target
    steps: list[list[Part]]
    labels: list[dict[str, str | int]]
    tables: np.ndarray
    arena_bytes: int
    input: slice
    output: slice
    work: int

    def kernels(self) -> list[Kernel]:
        return list({call.kernel: 0 for step in self.steps for part in step for call in part})


def plan(lowered: Lowered, target: Target, threads: int) -> Program:
    """This empties `lowered`, so that each step's weights go as soon as its tables are made."""
    memory = plan_memory(lowered)
    ends = [
        slice(start := int(memory.offsets[s.out[0]]), start + len(s.out) * s.geometry.stride)
        for s in (lowered.steps.pop(0), lowered.steps[-1])
    ]
    # Rounding to int16 would turn a difference in a float's last bit into a whole step.
    target = replace(target, fuses=lowered.scales is None)
    scales = np.ones(lowered.plane_count, np.float32) if lowered.scales is None else lowered.scales
    planner, steps, labels, total = Planner(memory, scales, target), [], [], 0
    while lowered.steps:
        step = lowered.steps.pop(0)
        work = _work(step, target)
        shares = max(1, min(threads, work // _LEAST_WORK_FOR_A_THREAD))
        if isinstance(step, Sums):
            steps.append(sums_calls(planner, step, shares))
        else:
            steps.append(plane_calls(planner, step, shares))
        labels.append(_label(step))
        total += work
    # The weights leave holes between the tables, as large again.
    return_freed_memory()
    tables = planner.join_tables()
    return_freed_memory()
    return Program(target, steps, labels, tables, memory.size, ends[0], ends[1], total)


def _work(step: Step, target: Target) -> int:
    weights = step.matrix.values.size if isinstance(step, Sums) else 0
    largest = step.source_geometry if isinstance(step, FromPlanes) else step.geometry
    return (weights + 4 * len(step.out)) * largest.vectors(target.vector_bytes)


def _label(step: Step) -> dict[str, str | int]:
    kernel, macs = type(step).__name__.lower(), 0
    if isinstance(step, Sums):
        kernel = "dense" if isinstance(step.matrix, DenseMatrix) else "sparse"
        macs = step.matrix.values.size * step.geometry.height * step.geometry.width
    label = {"layer": step.name, "kernel": kernel, "number": step.geometry.number.name}
    return {**label, "channels": len(step.out), "macs": macs}
