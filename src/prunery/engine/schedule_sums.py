"""Tiling a convolution for the registers, the caches and the threads."""

import itertools

import numpy as np

from prunery.engine.calls import Call, Part, bits, border_mask, span
from prunery.engine.matrices import DenseMatrix, SparseMatrix
from prunery.engine.memory import Memory
from prunery.engine.steps import ZERO, Sums
from prunery.engine.sums_kernel import FINISHES, LOOK_AHEAD, STARTS_FROM_PLANE, SumsKernel
from prunery.engine.target import Target, level_one_cache

# Multiply-adds in flight that keep two units of latency four busy.
_ACCUMULATORS = 8
_LEAST_VECTORS_FOR_A_THREAD = 6
# The share of L1 that a block of input planes may take; weights and outputs pass through too.
L1_SHARE = 0.75
# A segment loads and stores its tile once more, which takes this many entries to repay.
LEAST_ENTRIES = 8
# With fewer readers of each input than this, tiles share nothing and whole planes stream better.
LEAST_REUSE = 2.0
DENSE_SWEEP_BYTES = 128 << 10
# Headers, entries, and how many headers make a sweep over the plane.
Tables = tuple[np.ndarray, np.ndarray, int]


def schedule_sums(step: Sums, memory: Memory, target: Target, threads: int) -> list[Part]:
    dense = isinstance(step.matrix, DenseMatrix)
    vectors = step.geometry.vectors(target.lanes)
    rows, widest = target.dense_tile if dense else (1, target.sparse_tile)
    if dense and vectors == 1:
        rows = _ACCUMULATORS
    # Threads that share by position keep their activations in their own caches.
    by_position = vectors >= _LEAST_VECTORS_FOR_A_THREAD * threads
    shares = threads if by_position else 1
    tiles = _even_shares(vectors, shares * -(-vectors // (widest * shares)))
    sets = 1 if dense else min(4, -(-_ACCUMULATORS // (tiles[0] + 1)))

    def tables(piece: Sums) -> Tables:
        if dense:
            return _dense_tables(piece, memory, rows)
        return _sparse_tables(piece, memory, sets, tiles[0] * target.lanes)

    def part(shared: Tables, widths: list[int], start: int) -> Part:
        headers, entries, sweep = shared
        calls = []
        for width, run in itertools.groupby(widths):
            stop = start + width * len(list(run))
            kernel = SumsKernel(rows, width, sets, bool(step.high < np.inf))
            where = (4 * target.lanes * start, 4 * target.lanes * stop, border_mask(step.geometry))
            bounds = float(step.low), float(step.high)
            calls.append(
                Call(kernel, (*span(headers), sweep * headers[0].nbytes, entries, *where, *bounds))
            )
            start = stop
        return calls

    if by_position or threads == 1:
        shared, ends = tables(step), np.cumsum([0, *_even_shares(len(tiles), threads)])
        return [part(shared, tiles[a:b], sum(tiles[:a])) for a, b in itertools.pairwise(ends)]
    work = np.cumsum(step.matrix.row_counts() + 4)
    cuts = np.searchsorted(work, work[-1] * np.arange(1, threads) / threads) // rows * rows
    pieces = [piece for piece in np.split(np.arange(len(work)), cuts) if len(piece)]
    return [part(tables(step.select(piece)), tiles, 0) for piece in pieces]


def _even_shares(total: int, count: int) -> list[int]:
    return [total // count + (share < total % count) for share in range(count)]


def _row_words(step: Sums, memory: Memory) -> np.ndarray:
    planes = memory.offsets(step.out), memory.offsets(step.residual)
    return np.stack([*planes, bits(step.bias), bits(step.floor)], axis=1)


def _dense_tables(step: Sums, memory: Memory, rows: int) -> Tables:
    used, height = step.matrix.used_columns(), len(step.out)
    weights = step.matrix.values if len(used) == len(step.planes) else step.matrix.values[:, used]
    blocks = -(-height // rows)
    entries = np.zeros((blocks, len(used), 1 + rows), np.int32)
    entries[:, :, 0] = memory.offsets(step.planes[used], step.shifts[used])
    for row in range(rows):
        entries[: len(weights[row::rows]), :, 1 + row] = bits(weights[row::rows])
    words = np.tile(
        np.array([4 * memory.dump, 4 * memory.address[ZERO], 0, 0], np.int32), (blocks * rows, 1)
    )
    words[:height] = _row_words(step, memory)
    flags = FINISHES | STARTS_FROM_PLANE * (step.residual != ZERO).any()
    fixed = np.tile(np.array([entries[0].nbytes, flags], np.int32), (blocks, 1))
    sweep = max(1, DENSE_SWEEP_BYTES // max(1, entries[0].nbytes))
    return np.hstack([fixed, words.reshape(blocks, -1)]), entries, sweep


def _sparse_tables(step: Sums, memory: Memory, sets: int, tile: int) -> Tables:
    """Cut each row into segments by block of input planes, so that a block stays in L1."""
    matrix, height = step.matrix, len(step.out)
    assert isinstance(matrix, SparseMatrix)
    block_of_column, blocks, streams = _input_blocks(step, tile)
    key = block_of_column[matrix.columns] * np.int32(height) + matrix.rows
    counts = np.bincount(key, minlength=blocks * height).reshape(blocks, height)
    present = counts > 0
    present[-1] |= ~present.any(0)
    rank = present.cumsum(0)
    block, row = np.nonzero(present)
    first, last = rank[block, row] == 1, rank[block, row] == rank[-1, row]
    padded = -(-counts[block, row] // sets) * sets
    flags = STARTS_FROM_PLANE * (~first | (step.residual[row] != ZERO)) + FINISHES * last
    headers = np.column_stack([8 * padded, flags, _row_words(step, memory)[row]]).astype(np.int32)
    headers[~first, 3], headers[~first, 4:] = headers[~first, 2], bits(np.array([0, -np.inf]))
    # Like segments side by side make the kernel's branches predictable.
    order = np.arange(len(row)) if streams else np.lexsort((padded, flags, block))
    starts = np.empty(len(row), int)
    starts[order] = np.cumsum(padded[order]) - padded[order]
    by_segment = np.argsort(key, kind="stable")
    sizes = counts[block, row]
    places = np.arange(len(key)) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    entries = np.zeros((padded.sum(), 2), np.int32)
    entries[:, 0] = 4 * memory.address[ZERO]
    entries[places, 0] = memory.offsets(step.planes, step.shifts)[matrix.columns[by_segment]]
    entries[places, 1] = bits(matrix.values[by_segment])
    with_spares = headers[np.resize(order, len(order) + LOOK_AHEAD)]
    return with_spares[: len(order)], entries, 1 if streams else len(headers)


def _input_blocks(step: Sums, tile: int) -> tuple[np.ndarray, int, bool]:
    """Each column's block, how many blocks there are, and whether to go row by row instead."""
    used = step.matrix.used_columns()
    planes, which = np.unique(step.planes[used], return_inverse=True)
    block_of_column = np.zeros(len(step.planes), np.int32)
    count = len(step.matrix.values)
    if count <= LEAST_REUSE * len(used):
        return block_of_column, 1, True
    span_of_taps = int(np.ptp(step.shifts[used]))
    plane_bytes = 4 * min(tile + span_of_taps + 8, len(used) / len(planes) * (tile + 8))
    to_fit = np.ceil(len(planes) * plane_bytes / (L1_SHARE * level_one_cache()))
    blocks = int(max(1, min(to_fit, count // (LEAST_ENTRIES * len(step.out)))))
    block_of_column[used] = which * blocks // len(planes)
    return block_of_column, blocks, False
