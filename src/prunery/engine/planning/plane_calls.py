"""The calls of the steps that make each plane from one or two others."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from prunery.engine.kernels import planes as kernels
from prunery.engine.lowering import steps
from prunery.engine.planning.calls import Call, Part, Planner, records
from prunery.engine.target import LINE


def plane_calls(planner: Planner, step: steps.Step, threads: int) -> list[Part]:
    offsets = planner.memory.offsets
    rows = records(kernels.ROW, len(step.out), out=offsets[step.out])
    if isinstance(step, steps.Elementwise):
        rows["first"], rows["second"] = offsets[step.operands[0]], offsets[step.operands[-1]]
    elif isinstance(step, steps.FromPlanes):
        rows["first"] = offsets[step.source] + step.origin * step.source_geometry.number.itemsize
    call = _CALLS[type(step)](planner, step)
    shares = np.array_split(rows, 1 if isinstance(step, steps.Constant) else threads)
    return [
        [replace(call, arguments=call.arguments | {"rows": start, "end": end})]
        for start, end in map(planner.store, shares)
    ]


def _elementwise(planner: Planner, step: steps.Elementwise) -> Call:
    width = planner.target.vector_bytes
    arguments = {
        "length": width * step.geometry.vectors(width),
        "mask": planner.mask(step.geometry),
    }
    parameter = step.parameters[0] if step.parameters else 0.0
    return Call(
        kernels.ElementwiseKernel(step.kind, step.spread), {**arguments, "parameter": parameter}
    )


def _strided(planner: Planner, step: steps.Strided) -> Call:
    out, size = step.geometry, step.geometry.number.itemsize
    pitch = size * step.source_geometry.pitch
    arguments = {"height": out.height, "width": size * out.width, "pitch": size * out.pitch}
    arguments |= {"source_pitch": pitch, "source_step": pitch * step.stride[0]}
    mask = planner.mask(replace(out, height=1, pitch=out.width, margin=0))
    kernel = kernels.StridedKernel(out.number, step.stride[1], step.window)
    return Call(kernel, {**arguments, "mask": mask})


def _mean(planner: Planner, step: steps.Mean) -> Call:
    source, width = step.source_geometry, planner.target.vector_bytes
    factor = 1 / (source.height * source.width)
    return Call(kernels.MeanKernel(), {"length": width * source.vectors(width), "factor": factor})


def _resample(planner: Planner, step: steps.Resample) -> Call:
    (out_y, y), (out_x, x) = np.nonzero(step.row_weights), np.nonzero(step.column_weights)
    source, out = step.source_geometry, step.geometry
    pixel = (out_y[:, None] * out.width + out_x).ravel()
    taps = records(
        kernels.TAP,
        len(pixel),
        offset=(y[:, None] * source.pitch + x).ravel() * source.number.itemsize,
        weight=np.outer(step.row_weights[out_y, y], step.column_weights[out_x, x]).ravel(),
    )
    counts = np.bincount(pixel, minlength=out.height * out.width)
    pixels = records(
        kernels.PIXEL,
        len(counts),
        offset=out.positions() * out.number.itemsize,
        taps=counts * kernels.TAP.itemsize,
        start=np.where(counts == 0, step.fill, -np.inf if step.takes_max else 0),
    )
    (start, end), (first_tap, _) = map(planner.store, (pixels, taps[pixel.argsort(kind="stable")]))
    arguments: dict[str, float] = {"pixels": start, "pixels_end": end, "taps": first_tap}
    return Call(kernels.ResampleKernel(step.takes_max), arguments)


def _constant(planner: Planner, step: steps.Constant) -> Call:
    planes = step.geometry.planes(step.pixels, step.geometry.number)
    start, _ = planner.store(planes, LINE)
    return Call(kernels.ConstantKernel(), {"length": planes[0].nbytes, "planes": start})


_CALLS: dict[type, Callable[[Planner, Any], Call]] = {
    steps.Elementwise: _elementwise,
    steps.Strided: _strided,
    steps.Mean: _mean,
    steps.Resample: _resample,
    steps.Constant: _constant,
}
