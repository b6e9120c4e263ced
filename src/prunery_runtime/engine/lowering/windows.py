"""Lowering convolutions and pooling."""

import itertools
import math
from dataclasses import replace

import numpy as np

from prunery_runtime.engine.lowering.density import (
    is_coded,
    is_dense_in_float32,
    is_linear,
    takes_dot_products,
)
from prunery_runtime.engine.lowering.emitter import WIDEST_VECTOR_STRIDE, Emitter, Planes, Value
from prunery_runtime.engine.lowering.geometry import (
    FLOAT32,
    Axis,
    Geometry,
    is_depthwise,
    margin_for,
    reads_in_place,
    window_axes,
)
from prunery_runtime.engine.lowering.matrices import (
    CodedMatrix,
    DenseMatrix,
    Matrix,
    SparseMatrix,
    WindowMatrix,
)
from prunery_runtime.engine.lowering.steps import ZERO, Strided, Sums
from prunery_runtime.graph.graph import Node
from prunery_runtime.graph.tensors import RoundedTensor, SparseTensor

_LARGEST_VECTOR_WINDOW = 25
Axes = tuple[Axis, Axis]


def lower_conv(emitter: Emitter, node: Node, value: Value) -> Sums:
    geometry, axes = emitter.geometry, window_axes(emitter.graph, node)
    x, weight, bias = emitter.planes_of(value), node.tensors["weight"], node.tensors["bias"]
    if is_depthwise(emitter.graph, node):
        return emitter.weighted(geometry, *_depthwise(emitter, x, axes, weight), 0, bias)
    matrix: Matrix
    is_float = geometry.number == FLOAT32
    if (is_linear(node) and is_coded(node)) if is_float else takes_dot_products(node):
        matrix = _coded(weight, emitter.takes_bytes and not is_float, signed=not x.non_negative)
    elif is_float and is_dense_in_float32(node):
        matrix = DenseMatrix(np.asarray(weight).reshape(len(bias), -1))
    else:
        matrix = _sparse(weight, node.attrs["groups"])
    return emitter.weighted(geometry, matrix, *_columns(emitter, x, axes, geometry), bias)


def _depthwise(
    emitter: Emitter, x: Planes, axes: Axes, weight: np.ndarray | SparseTensor
) -> tuple[WindowMatrix, np.ndarray]:
    (rows, columns), height = axes, weight.shape[0]
    phases = _phases(emitter, x, axes, emitter.geometry)
    source = {phase: number for number, phase in enumerate(phases)}
    ys, xs = np.nonzero(np.outer(rows.live, columns.live))
    emitter.spend(height * len(ys))
    window = tuple(
        (source[rows.phase[y], columns.phase[x]], int(rows.offset[y]), int(columns.offset[x]))
        for y, x in zip(ys, xs, strict=True)
    )
    channels = np.arange(height) // (height // len(x.ids))
    sources = channels[:, None] * len(phases) + np.arange(len(phases))
    matrix = WindowMatrix(np.asarray(weight)[:, 0, ys, xs], sources, window)
    return matrix, np.stack(list(phases.values()), 1).ravel()


def _coded(weight: RoundedTensor, takes_bytes: bool, signed: bool) -> CodedMatrix:
    codes = np.zeros((weight.shape[0], math.prod(weight.shape[1:])), np.int8)
    codes.ravel()[weight.positions] = weight.codes()
    heaviest = int(np.abs(codes, dtype=np.int16).sum(1).max())
    # No sum of products can then pass 32 bits.
    largest = min(
        (127 if signed else 255) if takes_bytes else 32767, (2**31 - 1) // max(1, heaviest)
    )
    return CodedMatrix(codes, weight.step_sizes(), largest, signed)


def _sparse(weight: np.ndarray | SparseTensor, groups: int) -> SparseMatrix:
    height, width = weight.shape[0], math.prod(weight.shape[1:])
    sparse = SparseTensor.of(weight)
    rows = np.repeat(np.arange(height, dtype=np.int32), sparse.row_counts())
    columns = sparse.positions - rows * np.int32(width)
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
    for (row_phase, column_phase), ids in _phases(emitter, x, axes, geometry).items():
        taps = np.outer(
            rows.live & (rows.phase == row_phase), columns.live & (columns.phase == column_phase)
        )
        planes[:, taps] = ids[:, None]
    shifts = np.where(planes == ZERO, 0, rows.offset[:, None] * geometry.pitch + columns.offset)
    return planes.ravel(), shifts.ravel()


def _phases(
    emitter: Emitter, x: Planes, axes: Axes, geometry: Geometry
) -> dict[tuple[int, int], np.ndarray]:
    """The planes `x[row::stride, column::stride]` that a window reads, by row and column."""
    rows, columns = axes
    phases = list(itertools.product(*(sorted(set(a.phase[a.live].tolist())) for a in axes)))
    if reads_in_place(rows, columns):
        return dict.fromkeys(phases, x.ids)
    strides, keys, source = (rows.stride, columns.stride), {}, x.ids.tobytes()
    missing: dict[Geometry, list[tuple[int, int]]] = {}
    for row, column in phases:
        height, width = int(rows.length(row)), int(columns.length(column))
        margin = max(geometry.margin, margin_for(rows, columns, height, geometry.pitch))
        shape = replace(geometry, height=height, width=width, margin=margin)
        keys[row, column] = (source, shape, strides, row, column)
        if keys[row, column] not in emitter.made:
            missing.setdefault(shape, []).append((row, column))
    for shape, alike in missing.items():
        if columns.stride > WIDEST_VECTOR_STRIDE:
            for row, column in alike:
                ys, xs = (
                    np.arange(row, rows.size, strides[0]),
                    np.arange(column, columns.size, strides[1]),
                )
                emitter.made[keys[row, column]] = emitter.sampled(x, shape, ys, xs)
            continue
        # A plane's phases are made one after another, while it is in the cache.
        origins = np.tile([row * x.geometry.pitch + column for row, column in alike], len(x.ids))
        each = x.take(np.arange(len(x.ids)).repeat(len(alike)))
        split = emitter.moved(Strided, each, shape, origins, strides)
        for number, phase in enumerate(alike):
            emitter.made[keys[phase]] = split.take(slice(number, None, len(alike)))
    return {phase: emitter.made[key].ids for phase, key in keys.items()}


def lower_pool(emitter: Emitter, node: Node, value: Value) -> Value:
    x, geometry, axes = emitter.planes_of(value), emitter.geometry, window_axes(emitter.graph, node)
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
