"""Tiling a convolution for the registers, the caches and the threads."""

from dataclasses import replace
from typing import Any

import numpy as np

from prunery_runtime.engine.kernels.activation import GATES, Activation, gate_fields
from prunery_runtime.engine.kernels.sums import (
    CONTINUES,
    FINISHES,
    LOOK_AHEAD,
    STARTS_FROM_PLANE,
    SumsKernel,
)
from prunery_runtime.engine.lowering.geometry import INT16
from prunery_runtime.engine.lowering.matrices import DenseMatrix, SparseMatrix
from prunery_runtime.engine.lowering.steps import ZERO, Sums, tally
from prunery_runtime.engine.planning.calls import Call, Part, Planner, records
from prunery_runtime.engine.planning.tiles import even_shares, thread_shares
from prunery_runtime.engine.target import LINE, Target, level_one_cache

# Multiply-adds in flight that keep two units of latency four busy.
_ACCUMULATORS = 8
# Entries in a group, by the vectors in a plane.
_GROUPS = {1: 4, 2: 4, 3: 2, 4: 2}
# The share of L1 that a block of input planes may take; weights and outputs pass through too.
L1_SHARE = 0.75
# A segment loads and stores its tile once more, which takes this many entries to repay.
LEAST_ENTRIES = 8
# With fewer readers of each input than this, tiles share nothing and whole planes stream better.
LEAST_REUSE = 2.0
DENSE_SWEEP_BYTES = 128 << 10
_SHARED_LOADS_ABOVE = 0.8


def sums_calls(planner: Planner, step: Sums, threads: int) -> list[Part]:
    target, geometry = planner.target, step.geometry
    vectors = geometry.vectors(target.vector_bytes)
    # The group decides the order of the sum, so an int16 one depends on the plane alone.
    size = vectors if target.fuses else 2 * replace(geometry, images=1).vectors(LINE)
    if geometry.number == INT16 and planner.cached and size not in _GROUPS:
        step = _dense_if_full(step)
    dense = isinstance(step.matrix, DenseMatrix)
    rows = 1 if not dense else _ACCUMULATORS if vectors == 1 else target.dense_tile[0]
    group = 1 if dense else _GROUPS.get(size, 1)
    kernel = SumsKernel(geometry.number, rows, 0, group, activation_of(step))
    tables, mask = _dense_tables if dense else _sparse_tables, planner.mask(geometry)
    parts = []
    for piece, spans in thread_shares(step, threads, rows, target.vector_bytes):
        widest = -(-spans[0][1] // target.vector_bytes)
        call = tables(planner, piece, _with_tile(kernel, widest, target))
        for first, last in spans:
            span = {"first": first, "last": last, "mask": mask}
            parts.append([Call(call.kernel, call.arguments | span)])
    return parts


def _dense_if_full(step: Sums) -> Sums:
    """The same sums in the same order, for the kernel whose rows share each load. A weight that is
    applied in parts has a column for each."""
    assert isinstance(step.matrix, SparseMatrix)
    if len(step.matrix.values) <= _SHARED_LOADS_ABOVE * len(step.out) * len(step.planes):
        return step
    matrix = step.matrix.in_groups(1)
    key, each = (
        matrix.rows.astype(np.int64) * len(step.planes) + matrix.columns,
        np.arange(len(matrix.rows)),
    )
    part = each - np.maximum.accumulate(np.where(np.diff(key, prepend=-1) > 0, each, 0))
    parts = np.zeros(len(step.planes), int)
    np.maximum.at(parts, matrix.columns, part + 1)
    if len(part) <= _SHARED_LOADS_ABOVE * len(step.out) * parts.sum():
        return step
    values = np.zeros((len(step.out), parts.sum()), np.float32)
    values[matrix.rows, (np.cumsum(parts) - parts)[matrix.columns] + part] = matrix.values
    planes, shifts = step.planes.repeat(parts), step.shifts.repeat(parts)
    return replace(step, matrix=DenseMatrix(values), planes=planes, shifts=shifts)


def activation_of(step: Sums) -> Activation:
    return Activation(step.geometry.number, step.function, bool(step.high < np.inf))


def _with_tile(kernel: SumsKernel, vectors: int, target: Target) -> SumsKernel:
    return replace(kernel, vectors=even_shares(vectors, -(-vectors // kernel.widest(target)))[0])


def stored_as(values: Any, number: np.dtype) -> np.ndarray:
    return np.floor(values + 0.5).clip(-32768, 32767).astype(INT16) if number == INT16 else values


def row_records(planner: Planner, step: Sums, layout: np.dtype, **given: Any) -> np.ndarray:
    """Those of a row's usual fields that `layout` has."""
    offsets, scales = planner.memory.offsets, planner.scales[step.out]
    fields = {"out": offsets[step.out], "start": offsets[step.residual]}
    for name in {"bias", "floor", "low", "high"}.intersection(layout.names or ()):
        fields[name] = stored_as(getattr(step, name) / scales, layout[name])
    if step.function in GATES:
        fields |= gate_fields(step.function, scales)
    fields |= given
    return records(layout, len(step.out), **{name: fields[name] for name in layout.names or ()})


def in_blocks(values: np.ndarray, size: int) -> np.ndarray:
    """Filled out to a multiple of `size` with copies of the last."""
    return np.concatenate([values, values[-1:].repeat(-len(values) % size, 0)])


def column_offsets(planner: Planner, step: Sums) -> np.ndarray:
    shifts = step.shifts * step.geometry.cell
    return planner.memory.offsets[step.planes] + shifts.astype(np.int32)


def _stored(
    planner: Planner, kernel: SumsKernel, segments: np.ndarray, entries: np.ndarray, sweep: int
) -> Call:
    """`sweep` is how many segments go over the whole plane before the next ones start."""
    start, _ = planner.store(np.resize(segments, len(segments) + LOOK_AHEAD))
    arguments = {"segments": start, "end": start + segments.nbytes}
    arguments |= {
        "sweep": min(sweep, len(segments)) * segments.itemsize,
        "entries": planner.store(entries)[0],
    }
    return Call(kernel, {**arguments})


def _dense_tables(planner: Planner, step: Sums, kernel: SumsKernel) -> Call:
    used, height, rows = step.matrix.used_columns, len(step.out), kernel.rows
    weights = step.matrix.values if len(used) == len(step.planes) else step.matrix.values[:, used]
    weights, blocks = in_blocks(stored_as(weights, kernel.number), rows), -(-height // rows)
    entries = np.zeros((blocks, len(used)), kernel.entry)
    entries["offset"] = column_offsets(planner, step)[used]
    entries["weights"] = weights.reshape(blocks, rows, len(used)).transpose(0, 2, 1)
    filled = in_blocks(row_records(planner, step, kernel.row), rows)
    flags = FINISHES | STARTS_FROM_PLANE * (step.residual != ZERO).any()
    size = entries[0].nbytes
    segments = records(
        kernel.segment, blocks, bytes=size, flags=flags, rows=filled.reshape(-1, rows)
    )
    return _stored(planner, kernel, segments, entries, max(1, DENSE_SWEEP_BYTES // max(1, size)))


def _sparse_tables(planner: Planner, step: Sums, kernel: SumsKernel) -> Call:
    """Cut each row into segments by block of input planes, so that a block stays in L1.

    A row's entries keep their order, whatever the blocks.
    """
    assert isinstance(step.matrix, SparseMatrix)
    matrix, height, group = step.matrix.in_groups(kernel.group), len(step.out), kernel.group
    tile = kernel.vectors * planner.target.vector_bytes
    block_of_column, blocks, streams = _input_blocks(step, tile if planner.cached else 0)
    key = matrix.rows[::group] * np.int32(blocks) + block_of_column.take(matrix.columns[::group])
    counts = group * np.bincount(key, minlength=height * blocks).reshape(height, blocks)
    present = counts > 0
    present[:, -1] |= ~present.any(1)
    row, block = np.nonzero(present)
    first, last = np.diff(row, prepend=-1) > 0, np.diff(row, append=height) > 0
    flags = np.where(first, STARTS_FROM_PLANE * (step.residual[row] != ZERO), CONTINUES)
    flags, sizes = flags + FINISHES * last, counts[row, block]
    offsets = column_offsets(planner, step).take(matrix.columns)
    starts, fields = np.cumsum(sizes) - sizes, {}
    if len(offsets) and planner.cached:
        fields["base"] = np.minimum.reduceat(offsets, starts[sizes > 0])[np.cumsum(sizes > 0) - 1]
        near = (offsets - fields["base"].repeat(sizes)) >> (kernel.number.itemsize // 2)
        if near.max() < 1 << 16:
            kernel, offsets = replace(kernel, near=True), near
    segments = records(
        kernel.segment,
        len(row),
        bytes=sizes * kernel.entry.itemsize,
        flags=flags,
        rows=row_records(planner, step, kernel.row)[row, None],
        **(fields if kernel.near else {}),
    )
    # Like segments side by side make the kernel's branches predictable.
    order = (
        np.arange(len(row)) if streams or not planner.cached else np.lexsort((sizes, flags, block))
    )
    moves = (starts[order] - (np.cumsum(sizes[order]) - sizes[order])).repeat(sizes[order])
    picks = moves + np.arange(len(moves))
    weights = stored_as(matrix.values, kernel.number).take(picks)[:, None]
    entries = records(kernel.entry, len(picks), offset=offsets.take(picks), weights=weights)
    return _stored(planner, kernel, segments[order], entries, 1 if streams else len(segments))


def _input_blocks(step: Sums, tile_bytes: int) -> tuple[np.ndarray, int, bool]:
    """Each column's block, how many blocks there are, and whether to go row by row instead."""
    used, size = step.matrix.used_columns, step.geometry.cell
    block_of_column = np.zeros(len(step.planes), np.int32)
    count = len(step.matrix.values)
    if count <= LEAST_REUSE * len(used) or not tile_bytes:
        return block_of_column, 1, count <= LEAST_REUSE * len(used)
    planes, touched = len(tally(step.planes[used])[0]), tile_bytes + 32
    needed = min(planes * (touched + size * int(np.ptp(step.shifts[used]))), len(used) * touched)
    to_fit = np.ceil(needed / (L1_SHARE * level_one_cache()))
    blocks = int(max(1, min(to_fit, count // (LEAST_ENTRIES * len(step.out)))))
    block_of_column[used] = np.arange(len(used)) * blocks // len(used)
    return block_of_column, blocks, False
