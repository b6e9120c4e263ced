"""From a step to the kernel calls that carry it out."""

import numpy as np

from prunery.engine import plane_kernels
from prunery.engine.calls import Call, Kernel, Part, bits, border_mask, span
from prunery.engine.geometry import Geometry
from prunery.engine.memory import Memory
from prunery.engine.schedule_sums import schedule_sums
from prunery.engine.steps import Elementwise, FromPlanes, Mean, Resample, Step, Strided, Sums
from prunery.engine.target import Target

# About ten microseconds; less than this is not worth handing to another thread.
_LEAST_WORK_FOR_A_THREAD = 20_000


def work(step: Step, target: Target) -> int:
    """Roughly how many vector operations a step takes."""
    weights = step.matrix.values.size if isinstance(step, Sums) else 0
    largest = step.source_geometry if isinstance(step, FromPlanes) else step.geometry
    return (weights + 4 * len(step.out)) * largest.vectors(target.lanes)


def schedule(step: Step, memory: Memory, target: Target, threads: int) -> list[Part]:
    threads = max(1, min(threads, work(step, target) // _LEAST_WORK_FOR_A_THREAD))
    if isinstance(step, Sums):
        return schedule_sums(step, memory, target, threads)
    if isinstance(step, Elementwise):
        sources = [memory.offsets(operand) for operand in step.operands]
    else:
        assert isinstance(step, FromPlanes)
        sources = [memory.offsets(step.source, step.origin)]
    kernel, arguments = _kernel(step, target.lanes)
    rows = np.stack([memory.offsets(step.out), *sources], axis=1)
    return [[Call(kernel, (*span(share), *arguments))] for share in np.array_split(rows, threads)]


def _kernel(step: Step, lanes: int) -> tuple[Kernel, tuple[int | float | np.ndarray, ...]]:
    out = step.geometry
    if isinstance(step, Elementwise):
        parameter = float(step.parameters[0]) if step.parameters else 0.0
        arguments = 4 * lanes * out.vectors(lanes), border_mask(out), parameter
        return plane_kernels.ElementwiseKernel(step.kind, step.spread), arguments
    if isinstance(step, Strided):
        pitch = 4 * step.source_geometry.pitch
        mask = border_mask(Geometry(1, out.width, out.width))
        sizes = out.height, 4 * out.width, 4 * out.pitch, pitch, pitch * step.stride[0]
        return plane_kernels.StridedKernel(step.stride[1], step.window), (*sizes, mask)
    if isinstance(step, Mean):
        source = step.source_geometry
        length = 4 * lanes * source.vectors(lanes)
        return plane_kernels.MeanKernel(), (length, 1 / (source.height * source.width))
    assert isinstance(step, Resample)
    return plane_kernels.ResampleKernel(step.takes_max), _resample_tables(step)


def _resample_tables(step: Resample) -> tuple[int | np.ndarray, ...]:
    (out_y, y), (out_x, x) = np.nonzero(step.row_weights), np.nonzero(step.column_weights)
    pixel = (out_y[:, None] * step.geometry.width + out_x).ravel()
    offsets = 4 * (y[:, None] * step.source_geometry.pitch + x).ravel()
    weights = np.outer(step.row_weights[out_y, y], step.column_weights[out_x, x]).ravel()
    entries = np.stack([offsets, bits(weights)], axis=1)[np.argsort(pixel, kind="stable")]
    positions = step.geometry.positions()
    counts = np.bincount(pixel, minlength=len(positions))
    start = np.where(counts == 0, step.fill, -np.inf if step.takes_max else 0)
    pixels = np.stack([4 * positions, bits(start), 8 * counts], axis=1)
    return *span(pixels), entries.astype(np.int32)
