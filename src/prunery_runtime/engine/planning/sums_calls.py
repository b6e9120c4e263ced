"""Tiling a convolution for the registers, the caches and the threads."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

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
from prunery_runtime.engine.planning.tiles import even_shares
from prunery_runtime.engine.target import LINE, Target, level_one_cache

# Multiply-adds in flight that keep two units of latency four busy.
_ACCUMULATORS = 8
# Entries in a group, by the vectors in a plane.
_GROUPS = {1: 4, 2: 4, 3: 2, 4: 2}
_LEAST_VECTORS_FOR_A_THREAD = 6
# The share of L1 that a block of input planes may take; weights and outputs pass through too.
L1_SHARE = 0.75
# A segment loads and stores its tile once more, which takes this many entries to repay.
LEAST_ENTRIES = 8
# With fewer readers of each input than this, tiles share nothing and whole planes stream better.
LEAST_REUSE = 2.0
DENSE_SWEEP_BYTES = 128 << 10


def sums_calls(planner: Planner, step: Sums, threads: int) -> list[Part]:
    dense, target, geometry = isinstance(step.matrix, DenseMatrix), planner.target, step.geometry
    vectors = geometry.vectors(target.vector_bytes)
    rows = 1 if not dense else _ACCUMULATORS if vectors == 1 else target.dense_tile[0]
    # The group decides the order of the sum, so an int16 one depends on the plane alone.
    size = vectors if target.fuses else 2 * replace(geometry, images=1).vectors(LINE)
    group = 1 if dense else _GROUPS.get(size, 1)
    kernel = SumsKernel(geometry.number, rows, 0, group, bool(step.high < np.inf))
    tables, mask = _dense_tables if dense else _sparse_tables, planner.mask(geometry)

    def part(call: Call, first: int, last: int) -> Part:
        span = {"first": first, "last": min(last, geometry.extent), "mask": mask}
        return [Call(call.kernel, call.arguments | span)]

    # Threads that share by position keep their activations in their own caches.
    if threads == 1 or vectors >= _LEAST_VECTORS_FOR_A_THREAD * threads:
        # In whole cache lines, which two threads would otherwise fight over.
        shares = [LINE * lines for lines in even_shares(geometry.vectors(LINE), threads)]
        widest = min(vectors, shares[0] // target.vector_bytes)
        shared = tables(planner, step, _with_tile(kernel, widest, target))
        ends = itertools.accumulate(shares, initial=0)
        return [part(shared, first, last) for first, last in itertools.pairwise(ends)]
    work, kernel = np.cumsum(step.matrix.row_counts + 4), _with_tile(kernel, vectors, target)
    cuts = np.searchsorted(work, work[-1] * np.arange(1, threads) / threads) // rows * rows
    pieces = [piece for piece in np.split(np.arange(len(work)), cuts) if len(piece)]
    return [part(tables(planner, step.select(p), kernel), 0, geometry.extent) for p in pieces]


def _with_tile(kernel: SumsKernel, vectors: int, target: Target) -> SumsKernel:
    return replace(kernel, vectors=even_shares(vectors, -(-vectors // kernel.widest(target)))[0])


def stored_as(values: Any, number: np.dtype) -> np.ndarray:
    return np.floor(values + 0.5).clip(-32768, 32767).astype(INT16) if number == INT16 else values


def _rows(planner: Planner, step: Sums, kernel: SumsKernel) -> np.ndarray:
    offsets = planner.memory.offsets
    fields = {"out": offsets[step.out], "start": offsets[step.residual]}
    for name in (kernel.row.names or ())[2:]:
        fields[name] = stored_as(getattr(step, name) / planner.scales[step.out], kernel.number)
    return records(kernel.row, len(step.out), **fields)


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
    blocks = -(-height // rows)
    entries = np.zeros((blocks, len(used)), kernel.entry)
    entries["offset"] = column_offsets(planner, step)[used]
    for row in range(rows):
        entries["weights"][: len(weights[row::rows]), :, row] = weights[row::rows]
    memory = planner.memory
    filled = records(kernel.row, blocks * rows, out=memory.dump, start=memory.offsets[ZERO])
    filled[:height] = _rows(planner, step, kernel)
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
        rows=_rows(planner, step, kernel)[row, None],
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
