"""The calls of the steps that make each plane from one or two others."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from prunery_runtime.engine.kernels import planes as kernels
from prunery_runtime.engine.kernels.stacked import InterleaveKernel, StackedMeanKernel
from prunery_runtime.engine.lowering import steps
from prunery_runtime.engine.lowering.geometry import Geometry
from prunery_runtime.engine.planning.calls import Call, Part, Planner, records
from prunery_runtime.engine.target import LINE


def plane_calls(planner: Planner, step: steps.Step, threads: int) -> list[Part]:
    offsets, scales = planner.memory.offsets, planner.scales
    call = _CALLS[type(step)](planner, step)
    fields = {"out": offsets[step.out], "out_factor": 1 / scales[step.out]}
    if isinstance(step, steps.Elementwise):
        for name, planes in zip(("first", "second"), step.operands, strict=False):
            fields |= {name: offsets[planes], f"{name}_factor": scales[planes]}
    elif isinstance(step, steps.FromPlanes):
        source = step.source_geometry
        fields["first"] = offsets[step.source] + step.origin * source.cell
        fields["first_factor"] = scales[step.source] / (source.height * source.width)
    layout = call.kernel.row
    rows = records(layout, len(step.out), **{n: fields[n] for n in fields if n in layout.names})
    shares = np.array_split(rows, 1 if isinstance(step, steps.Constant) else threads)
    return [
        [replace(call, arguments=call.arguments | {"rows": start, "end": end})]
        for start, end in map(planner.store, shares)
    ]


def _elementwise(planner: Planner, step: steps.Elementwise) -> Call:
    out = step.geometry
    numbers = (out.number, *step.numbers)
    kernel = kernels.ElementwiseKernel(step.kind, step.spread, numbers, out.images > 1)
    arguments = {"length": out.extent // out.number.itemsize, "mask": planner.mask(out)}
    return Call(kernel, {**arguments, "parameter": step.parameters[0] if step.parameters else 0.0})


def _strided(planner: Planner, step: steps.Strided) -> Call:
    out, size = step.geometry, step.geometry.number.itemsize
    if out.images > 1:
        y, x, down, across = np.indices((out.height, out.width, *step.window)).reshape(4, -1)
        source = (
            (y * step.stride[0] + down) * step.source_geometry.pitch + x * step.stride[1] + across
        )
        return _by_pixel(planner, out, (y * out.width + x, source, 1.0), True, 0.0)
    pitch = size * step.source_geometry.pitch
    arguments = {"height": out.height, "width": size * out.width, "pitch": size * out.pitch}
    arguments |= {"source_pitch": pitch, "source_step": pitch * step.stride[0]}
    mask = planner.mask(replace(out, height=1, pitch=out.width, margin=0))
    line_step = step.source_geometry.pitch * step.stride[0]
    narrow = step.window == (1, 1) and step.stride[1] == 2 and line_step * size < 2 * LINE
    lines = (out.pitch, line_step) if narrow else None
    # A vector that starts at the last line reads its mask past the plane's end.
    plane_mask = planner.mask(out, spare_line=True) if narrow else mask
    kernel = kernels.StridedKernel(out.number, step.stride[1], step.window, lines)
    return Call(kernel, {**arguments, "mask": mask, "plane_mask": plane_mask})


def _mean(_planner: Planner, step: steps.Mean) -> Call:
    source = step.source_geometry
    if source.images > 1:
        return Call(
            StackedMeanKernel(source.number, source.images, source.extent // source.cell), {}
        )
    return Call(kernels.MeanKernel(source.number), {"length": source.extent})


def _resample(planner: Planner, step: steps.Resample) -> Call:
    (out_y, y), (out_x, x) = np.nonzero(step.row_weights), np.nonzero(step.column_weights)
    pixel = (out_y[:, None] * step.geometry.width + out_x).ravel()
    source = (y[:, None] * step.source_geometry.pitch + x).ravel()
    weight = np.outer(step.row_weights[out_y, y], step.column_weights[out_x, x]).ravel()
    return _by_pixel(planner, step.geometry, (pixel, source, weight), step.takes_max, step.fill)


def _regrid(planner: Planner, step: steps.Regrid) -> Call:
    source = step.source_geometry.positions()
    return _by_pixel(planner, step.geometry, (np.arange(len(source)), source, 1.0), False, 0.0)


def _by_pixel(planner: Planner, out: Geometry, reads: Any, takes_max: bool, fill: float) -> Call:
    """`reads` has, for each tap, its output pixel, the position that it reads and its weight."""
    pixel, source, weight = reads
    taps = records(kernels.TAP, len(pixel), offset=source * out.cell, weight=weight)
    counts = np.bincount(pixel, minlength=out.height * out.width)
    pixels = records(
        kernels.PIXEL,
        len(counts),
        offset=out.positions() * out.cell,
        taps=counts * kernels.TAP.itemsize,
        start=np.where(counts == 0, fill, -np.inf if takes_max else 0),
    )
    (start, end), (first_tap, _) = map(planner.store, (pixels, taps[pixel.argsort(kind="stable")]))
    arguments: dict[str, float] = {"pixels": start, "pixels_end": end, "taps": first_tap}
    return Call(kernels.ResampleKernel(out.number, takes_max, out.images), arguments)


def _interleave(planner: Planner, step: steps.Interleave) -> Call:
    kernel = InterleaveKernel(step.geometry.number, step.geometry.images)
    return Call(kernel, {"length": step.source_geometry.extent})


def _constant(planner: Planner, step: steps.Constant) -> Call:
    planes = step.geometry.planes(step.pixels, step.geometry.number)
    start, _ = planner.store(planes, LINE)
    return Call(kernels.ConstantKernel(), {"length": planes[0].nbytes, "planes": start})


_CALLS: dict[type, Callable[[Planner, Any], Call]] = {
    steps.Elementwise: _elementwise,
    steps.Strided: _strided,
    steps.Mean: _mean,
    steps.Resample: _resample,
    steps.Regrid: _regrid,
    steps.Interleave: _interleave,
    steps.Constant: _constant,
}
