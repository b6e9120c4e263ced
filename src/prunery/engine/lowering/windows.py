"""Lowering convolutions and pooling."""

import math

import numpy as np

from prunery.engine.lowering.emitter import WIDEST_VECTOR_STRIDE, Emitter, Planes, Value
from prunery.engine.lowering.geometry import Axis, Geometry, margin_for, reads_in_place, window_axes
from prunery.engine.lowering.matrices import DenseMatrix, Matrix, SparseMatrix
from prunery.engine.lowering.steps import ZERO, Strided, Sums
from prunery.graph.graph import Node
from prunery.graph.tensors import SparseTensor

# Above this share of surviving weights the dense kernel, which reuses each load, is faster.
DENSE_ABOVE = 0.65
_LARGEST_VECTOR_WINDOW = 25
Axes = tuple[Axis, Axis]


def lower_conv(emitter: Emitter, node: Node, value: Value) -> Sums:
    geometry, axes = emitter.geometry, window_axes(emitter.graph, node)
    planes, shifts = _columns(emitter, emitter.planes(value), axes, geometry)
    matrix = _matrix(node.tensors["weight"], node.attrs["groups"])
    return emitter.weighted(geometry, matrix, planes, shifts, node.tensors["bias"])


def _matrix(weight: np.ndarray | SparseTensor, groups: int) -> Matrix:
    height, width = weight.shape[0], math.prod(weight.shape[1:])
    count = len(weight.values) if isinstance(weight, SparseTensor) else np.count_nonzero(weight)
    if groups == 1 and count > DENSE_ABOVE * height * width:
        return DenseMatrix(np.asarray(weight).reshape(height, width))
    sparse = SparseTensor.of(weight)
    rows, columns = np.divmod(sparse.positions.astype(np.int32), width)
    if groups > 1:
        columns += rows // (height // groups) * width
    return SparseMatrix.of(height, rows, columns, sparse.values)


def _columns(
    emitter: Emitter, x: Planes, axes: Axes, geometry: Geometry
) -> tuple[np.ndarray, np.ndarray]:
    """The plane and shift for each input channel, kernel row and kernel column."""
    rows, columns = axes
    emitter.spend(len(x.ids) * len(rows.live) * len(columns.live))
    planes = np.full((len(x.ids), len(rows.live), len(columns.live)), ZERO)
    for row_phase in np.unique(rows.phase[rows.live]):
        for column_phase in np.unique(columns.phase[columns.live]):
            phase = x
            if not reads_in_place(rows, columns):
                ys = np.arange(row_phase, rows.size, rows.stride)
                xs = np.arange(column_phase, columns.size, columns.stride)
                margin = max(geometry.margin, margin_for(rows, columns, len(ys), geometry.pitch))
                phase = emitter.sampled(
                    x, Geometry(len(ys), len(xs), geometry.pitch, margin), ys, xs
                )
            taps = np.outer(
                rows.live & (rows.phase == row_phase),
                columns.live & (columns.phase == column_phase),
            )
            planes[:, taps] = phase.ids[:, None]
    shifts = np.where(planes == ZERO, 0, rows.offset[:, None] * geometry.pitch + columns.offset)
    return planes.ravel(), shifts.ravel()


def lower_pool(emitter: Emitter, node: Node, value: Value) -> Value:
    x, geometry, axes = emitter.planes(value), emitter.geometry, window_axes(emitter.graph, node)
    kind, kernel, padding = node.attrs["kind"], node.attrs["kernel"], node.attrs["padding"]
    taps = math.prod(kernel)
    if kind == "max":
        # The borders hold zeros, which are harmless only among values that are not negative.
        if (
            x.non_negative
            and taps <= _LARGEST_VECTOR_WINDOW
            and axes[1].stride <= WIDEST_VECTOR_STRIDE
        ):
            origin = -padding[0] * x.geometry.pitch - padding[1]
            return emitter.moved(
                Strided, x, geometry, origin, tuple(node.attrs["stride"]), tuple(kernel)
            )
        return emitter.resampled(x, geometry, _covered(axes[0]), _covered(axes[1]), True)
    planes, shifts = _columns(emitter, x, axes, geometry)
    each = np.arange(len(planes))
    matrix = SparseMatrix.of(len(x.ids), each // taps, each, 1 / taps)
    means = emitter.weighted(geometry, matrix, planes, shifts, np.zeros(len(x.ids)))
    if kind == "avg_padded" or not any(padding):
        return means
    inside = np.outer(_covered(axes[0]).sum(1), _covered(axes[1]).sum(1))
    correction = emitter.constant(taps / inside[None]).take(np.zeros(len(x.ids), int))
    return emitter.elementwise("mul", emitter.planes(means), correction)


def _covered(axis: Axis) -> np.ndarray:
    """For each output, which inputs its window holds."""
    first = (np.arange(axis.outputs) + axis.offset[0]) * axis.stride + axis.phase[0]
    distance = np.arange(axis.size) - first[:, None]
    return (distance >= 0) & (distance < len(axis.live))
