"""The calls of the kernels that read every weight: depthwise, dot products and linear layers."""

import numpy as np

from prunery_runtime.engine.kernels import linear
from prunery_runtime.engine.kernels.builder import F32, I8, I16, I32, U8
from prunery_runtime.engine.kernels.depthwise import DepthwiseKernel
from prunery_runtime.engine.kernels.dot import COLUMN, DotKernel
from prunery_runtime.engine.lowering.matrices import CodedMatrix, WindowMatrix
from prunery_runtime.engine.lowering.steps import ZERO, Sums
from prunery_runtime.engine.planning.calls import Call, Part, Planner, records
from prunery_runtime.engine.planning.memory import whole_lines
from prunery_runtime.engine.planning.sums_calls import (
    activation_of,
    column_offsets,
    in_blocks,
    row_records,
    stored_as,
)
from prunery_runtime.engine.planning.tiles import row_shares, thread_shares
from prunery_runtime.engine.target import LINE

# No instruction set's tile of dot products is wider.
_MOST_PANEL_LINES = 3
_BYTE_KINDS = {"signed": I8, "unsigned": U8}


def depthwise_calls(planner: Planner, step: Sums, threads: int) -> list[Part]:
    assert isinstance(step.matrix, WindowMatrix)
    geometry = step.geometry
    kernel = DepthwiseKernel(geometry.number, step.matrix.window, activation_of(step))
    shared = {"pitch": geometry.pitch * geometry.cell, "length": geometry.extent}
    shared["masks"] = planner.mask(geometry, tuple(kernel.columns))
    shared["mask_bytes"] = geometry.vectors(LINE) * LINE
    parts = []
    for piece in row_shares(step, threads, 1):
        assert isinstance(piece.matrix, WindowMatrix)
        sources = planner.memory.offsets[piece.planes[piece.matrix.sources]]
        weights = stored_as(piece.matrix.values, geometry.number)
        rows, end = planner.store(
            row_records(planner, piece, kernel.row, sources=sources, weights=weights)
        )
        parts.append([Call(kernel, {**shared, "rows": rows, "end": end})])
    return parts


def panel_bytes(step: Sums) -> int:
    """What one thread packs the inputs of dot products into, at two to a word."""
    lines = min(_MOST_PANEL_LINES, step.geometry.vectors(LINE // 2))
    return LINE * lines * (len(step.matrix.used_columns) // 2 + 1)


def dot_calls(planner: Planner, step: Sums, threads: int) -> list[Part]:
    matrix, target = step.matrix, planner.target
    assert isinstance(matrix, CodedMatrix)
    # Inputs of 8 bits give the same sums in pairs, where the processor cannot take four.
    takes_bytes = matrix.largest <= (127 if matrix.signed else 255)
    kind = _BYTE_KINDS[target.byte_dot] if takes_bytes and target.byte_dot else I16
    has_residual = bool((step.residual != ZERO).any())
    kernel = DotKernel(kind, matrix.signed, target.dense_tile[0], 0, step.function, has_residual)
    # Every share of the rows packs the same columns, and so rounds them alike.
    used = in_blocks(matrix.used_columns, kernel.depth)
    offsets, scales = column_offsets(planner, step)[used], planner.scales[step.planes[used]]
    columns, columns_end = planner.store(records(COLUMN, len(used), offset=offsets, scale=scales))
    shared = {"columns": columns, "columns_end": columns_end, "largest": matrix.largest}
    shared["mask"] = planner.mask(step.geometry)
    parts: list[Part] = []
    for piece, spans in thread_shares(step, threads, kernel.rows, kernel.covers(target)):
        tables = shared | _dot_tables(planner, piece, kernel, matrix.used_columns)
        for first, last in spans:
            panel = planner.memory.scratch[int(step.out[0])] + len(parts) * panel_bytes(step)
            parts.append([Call(kernel, {**tables, "panel": panel, "first": first, "last": last})])
    return parts


def _dot_tables(
    planner: Planner, step: Sums, kernel: DotKernel, used: np.ndarray
) -> dict[str, int]:
    assert isinstance(step.matrix, CodedMatrix)
    codes = _padded(in_blocks(step.matrix.values[:, used], kernel.rows), 1, kernel.depth)
    scales = planner.scales[step.out]
    unit = 1 if step.function else scales
    fields = {
        "factor": step.matrix.steps / unit,
        "bias": step.bias / unit,
        "out_factor": 1 / scales,
    }
    fields |= {name: (getattr(step, name) / scales).clip(-32768, 32767) for name in ("low", "high")}
    fields["begin"] = -kernel.zero * codes[: len(scales)].sum(1)
    rows = row_records(planner, step, kernel.row, **fields)
    start, end = planner.store(in_blocks(rows, kernel.rows))
    words = _by_group(codes.astype(f"i{kernel.kind.itemsize}"), kernel.rows, kernel.depth)
    return {"rows": start, "end": end, "weights": planner.store(words)[0]}


def inputs_bytes(step: Sums) -> int:
    """What one thread of a linear layer gathers its inputs and its results in."""
    return linear.RESULTS_BYTES + whole_lines(F32.itemsize * len(step.matrix.used_columns))


def linear_calls(planner: Planner, step: Sums, threads: int) -> list[Part]:
    used = step.matrix.used_columns
    offsets = column_offsets(planner, step)[in_blocks(used, linear.WHOLE_LINE)]
    columns, columns_end = planner.store(offsets.astype(I32))
    shared: dict[str, float] = {"columns": columns, "columns_end": columns_end}
    shared["largest"] = getattr(step.matrix, "largest", 0)
    # In a table, since C has no literal for infinity.
    shared["clip"], _ = planner.store(records(linear.CLIP, 1, low=step.low, high=step.high))
    parts = []
    for number, piece in enumerate(row_shares(step, threads, linear.MOST_ROWS)):
        scratch = planner.memory.scratch[int(step.out[0])] + number * inputs_bytes(step)
        each = np.arange(len(piece.out))
        runs = np.split(each, [len(each) - len(each) % linear.MOST_ROWS])
        calls = [_linear_call(planner, piece.select(run), used) for run in runs if len(run)]
        parts.append(
            [
                Call(call.kernel, call.arguments | shared | {"scratch": scratch, "lane": lane})
                for lane in range(0, step.geometry.cell, F32.itemsize)
                for call in calls
            ]
        )
    return parts


def _linear_call(planner: Planner, step: Sums, used: np.ndarray) -> Call:
    matrix, line = step.matrix, linear.WHOLE_LINE
    height = min(linear.MOST_ROWS, -(-len(step.out) // line) * line)
    coded, has_residual = isinstance(matrix, CodedMatrix), bool((step.residual != ZERO).any())
    kernel = linear.LinearKernel(height, coded, step.function, has_residual)
    factors = matrix.steps if isinstance(matrix, CodedMatrix) else np.ones(len(step.out))
    heads = _padded(np.stack([factors, step.bias], 1).astype(F32), height, 1)
    weights = _padded(matrix.values[:, used], height, line)
    if coded:
        weights = _by_group(weights, height, linear.GROUP)[..., linear.BYTE_ORDER]
    else:
        weights = _by_group(weights.astype(F32), height, 1)
    blocks = [
        np.ascontiguousarray(each).reshape(len(weights), each[0].size).view(np.uint8)
        for each in (_by_group(heads, height, 1), weights)
    ]
    rows, end = planner.store(row_records(planner, step, kernel.row))
    start, _ = planner.store(np.concatenate(blocks, 1).view(np.int8), LINE)
    return Call(kernel, {"rows": rows, "end": end, "blocks": start})


def _padded(values: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return np.pad(values, [(0, -len(values) % rows), (0, -values.shape[1] % columns)])


def _by_group(values: np.ndarray, rows: int, depth: int) -> np.ndarray:
    """By block of rows, group of columns, row and column."""
    blocks = values.reshape(len(values) // rows, rows, values.shape[1] // depth, depth)
    return np.ascontiguousarray(blocks.transpose(0, 2, 1, 3))
