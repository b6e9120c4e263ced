"""Layers whose output is a single pixel: squeeze-excite and the head. Lanes are output channels."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prunery_runtime.engine.kernels.builder import (
    F32,
    I16,
    I32,
    INDEX,
    Builder,
    Count,
    Number,
    Table,
    Value,
    Values,
)
from prunery_runtime.engine.kernels.dot import LEAST_PEAK
from prunery_runtime.engine.kernels.planes import stored_as
from prunery_runtime.engine.kernels.vector_math import FUNCTIONS

# Rows and columns come in multiples of the first, and a block has up to the second of rows.
WHOLE_LINE, MOST_ROWS = 16, 64
# Columns that are taken at once. As bytes their weights fill a word, in this order.
GROUP, BYTE_ORDER = 4, (0, 2, 1, 3)
RESULTS_BYTES = MOST_ROWS * F32.itemsize
CLIP = np.dtype([("low", F32), ("high", F32)])
_RESIDUAL_ROW = np.dtype([("out", I32), ("start", I32), ("floor", F32)])
_PLAIN_ROW = np.dtype([("out", I32)])
_MOST_VECTORS, _VECTORS_OTHERWISE = 8, 4


@dataclass(frozen=True)
class LinearKernel:
    """A block's table has its `height` rows' factors, their biases, and then their weights for each
    group of columns: a word of `coded` bytes for each row, or a run of floats for each column.

    `scratch` holds a block's results, and then the inputs side by side. For coded weights those are
    scaled to whole numbers up to `largest`. `lane` is the image's place in a stacked pixel.
    """

    height: int
    coded: bool
    function: str | None
    has_residual: bool

    @property
    def row(self) -> np.dtype:
        return _RESIDUAL_ROW if self.has_residual else _PLAIN_ROW

    def build(
        self,
        f: Builder,
        arena: Value,
        *,
        columns: Table,
        columns_end: Table,
        rows: Table,
        end: Table,
        blocks: Table,
        scratch: Count,
        lane: Count,
        largest: Number,
        clip: Table,
    ) -> None:
        lanes, run = f.target.lanes(F32), self.height * F32.itemsize
        size, planes, results = lanes * F32.itemsize, arena + lane, arena + scratch
        vectors = run // size if run // size <= _MOST_VECTORS else _VECTORS_OTHERWISE
        across, inputs = range(0, vectors * size, size), results + RESULTS_BYTES
        low, high = clip[CLIP, "low"], clip[CLIP, "high"]

        def each_value(first: Value, last: Value, step: int, to: Value, do: Callable) -> Value:
            """`do(record, place)`, for floats side by side from `to`. Returns their end."""

            def one(record: Value, place: Value) -> Values:
                do(record, place)
                return [place + F32.itemsize]

            return f.loop(first, last, step, one, [to])[0]

        def gather(column: Value, place: Value) -> None:
            f.store(f.load(planes + f.convert(f.load(column, I32), INDEX), F32), place)

        def take_residual(row: Value, place: Value) -> None:
            start = f.load(planes + row[self.row, "start"], F32)
            f.store(start.at_least(row[self.row, "floor"]), place)

        def hand_out(row: Value, place: Value) -> None:
            f.store(f.load(place, F32), planes + row[self.row, "out"])

        def whole_group(at: Value, weights: Value, *sums: Value) -> Values:
            pairs = [f.splat(f.load(at + n * I32.itemsize, I32), lanes) for n in (0, 1)]
            totals = []
            for place, total in zip(across, sums, strict=True):
                word = f.load(weights + place, I32, lanes)
                for pair, codes in zip(pairs, (word << 8, word), strict=True):
                    total = f.dot(total, pair, f.apply("high_bytes", codes), I16)
                totals.append(total)
            return [weights + run, *totals]

        def float_group(at: Value, weights: Value, *sums: Value) -> Values:
            given = [f.splat(f.load(at + n * F32.itemsize, F32), lanes) for n in range(GROUP)]
            products = (
                [f.load(weights + (n * run + place), F32, lanes) * x for n, x in enumerate(given)]
                for place in across
            )
            apart = (functools.reduce(operator.add, each) for each in products)
            return [weights + GROUP * run, *map(operator.add, sums, apart)]

        def one_tile(block: Value, tile: Value) -> Values:
            zeros = [f.constant(0, I32 if self.coded else F32, lanes)] * vectors
            group, number = (whole_group, I16) if self.coded else (float_group, F32)
            starts = [block + tile + 2 * run, *zeros]
            reached, *sums = f.loop(inputs, inputs_end, GROUP * number.itemsize, group, starts)
            for at, total in zip(across, sums, strict=True):
                factor, bias = (f.load(block + tile + (n * run + at), F32, lanes) for n in (0, 1))
                value, place = f.convert(total, F32) * unit * factor + bias, results + tile + at
                if self.has_residual:
                    value += f.load(place, F32, lanes)
                if self.function:
                    value = FUNCTIONS[self.function](value, value)
                f.store(value.at_least(f.splat(low, lanes)).at_most(f.splat(high, lanes)), place)
            return [reached]

        def one_block(first: Value, block: Value) -> Values:
            last = (first + self.height * self.row.itemsize).at_most(end)
            if self.has_residual:
                each_value(first, last, self.row.itemsize, results, take_residual)
            stop, step = f.constant(run, INDEX), vectors * size
            (reached,) = f.loop(0, stop, step, lambda tile, _: one_tile(block, tile), [block])
            each_value(first, last, self.row.itemsize, results, hand_out)
            # The last tile began this far into the block.
            return [reached + (step - run)]

        inputs_end = each_value(columns, columns_end, I32.itemsize, inputs, gather)
        unit = f.constant(1, F32, lanes)
        if self.coded:
            inputs_end, unit = _made_whole(f, inputs, inputs_end, largest)
        f.loop(rows, end, self.height * self.row.itemsize, one_block, [blocks])


def _made_whole(f: Builder, start: Value, end: Value, largest: Value) -> tuple[Value, Value]:
    """Floats to int16, in place. Returns their new end, and what a 1 stands for."""
    lanes = f.target.lanes(F32)
    size, most = lanes * F32.itemsize, f.splat(largest, lanes)

    def find_peak(at: Value, peak: Value) -> Values:
        return [f.apply("abs", f.load(at, F32, lanes)).at_least(peak)]

    def round_off(at: Value, to: Value) -> Values:
        f.store(stored_as(f.load(at, F32, lanes) * factor, I16), to)
        return [to + lanes * I16.itemsize]

    (peak,) = f.loop(start, end, size, find_peak, [f.constant(LEAST_PEAK, F32, lanes)])
    for shift in range(1, lanes.bit_length()):
        peak = peak.at_least(f.slide(peak, peak, lanes >> shift))
    factor = most / peak
    return f.loop(start, end, size, round_off, [start])[0], peak / most
