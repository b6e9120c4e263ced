"""Dense int16 layers, as dot products of small integers with exact 32-bit sums."""

from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import chain, product
from operator import or_

import numpy as np

from prunery_runtime.engine.kernels.builder import (
    F32,
    I8,
    I16,
    I32,
    Builder,
    Count,
    Number,
    Table,
    Value,
    Values,
    offset_of,
)
from prunery_runtime.engine.kernels.planes import stored_as
from prunery_runtime.engine.kernels.vector_math import FUNCTIONS, ROUNDER
from prunery_runtime.engine.target import Target

# An input plane, and what a stored 1 stands for there.
COLUMN = np.dtype([("offset", I32), ("scale", F32)])
LEAST_PEAK = 1e-30


@dataclass(frozen=True)
class DotKernel:
    """For each tile of pixels, the inputs are first packed into a `panel` of integers of one
    `kind`. Each pixel is scaled so that its largest input becomes `largest`, so none is clipped.
    Blocks of `rows` output planes then run over the panel, with a word of weights for each row.
    """

    kind: np.dtype
    signed: bool
    rows: int
    vectors: int
    function: str | None
    has_residual: bool

    @property
    def depth(self) -> int:
        """The inputs in a word."""
        return I32.itemsize // self.kind.itemsize

    @property
    def zero(self) -> int:
        """Added to bytes, to suit the processor's signs. A row's `begin` undoes it."""
        return 0 if self.kind == I16 else 128 * (self.signed - (self.kind == I8))

    def widest(self, target: Target) -> int:
        return target.dense_tile[1]

    def covers(self, target: Target) -> int:
        return target.lanes(I32) * I16.itemsize

    @cached_property
    def row(self) -> np.dtype:
        """With a `function`, the sum is in real units, which `out_factor` then takes it from."""
        wholes = ["out", *["begin"] * bool(self.zero), *["start"] * self.has_residual]
        numbers = ["factor", "bias", *["floor"] * self.has_residual]
        numbers += ["out_factor"] if self.function else ["low", "high"]
        return np.dtype([*((name, I32) for name in wholes), *((name, F32) for name in numbers)])

    def build(
        self,
        f: Builder,
        arena: Value,
        *,
        columns: Table,
        columns_end: Table,
        rows: Table,
        end: Table,
        weights: Table,
        panel: Count,
        largest: Number,
        first: Count,
        last: Count,
        mask: Table,
    ) -> None:
        def one_tile(position: Value) -> None:
            tile, start = arena + position, arena + panel
            stop, *units = self._pack(f, tile, columns, columns_end, start, largest)

            def one_block(block: Value, words: Value) -> Values:
                each = [block + n * self.row.itemsize for n in range(self.rows)]
                words, *sums = self._multiply(f, each, start, stop, words)
                by_row = (sums[at : at + self.vectors] for at in range(0, len(sums), self.vectors))
                results = map(
                    partial(self._finished, f, tile, mask + position, units), each, by_row
                )
                # A last block repeats a row, whose residual must not yet be overwritten.
                for result, place in chain.from_iterable(
                    list(results) if self.has_residual else results
                ):
                    f.store(result, place)
                return [words]

            f.loop(rows, end, self.rows * self.row.itemsize, one_block, [weights])

        f.loop(first, last, self.vectors * self.covers(f.target), one_tile)

    def _pack(
        self, f: Builder, tile: Value, columns: Value, end: Value, panel: Value, largest: Value
    ) -> Values:
        """Returns the panel's end, and then what a packed 1 stands for in each pixel."""
        lanes, bits = f.target.lanes(I32), 32 // self.depth

        def inputs(column: Value) -> Values:
            plane, scale = tile + column[COLUMN, "offset"], f.splat(column[COLUMN, "scale"], lanes)
            loads = (f.load(plane + n * self.covers(f.target), I16, lanes) for n in self._across)
            return [f.convert(each, F32) * scale for each in loads]

        def group(first: Value) -> list[Values]:
            """By vector, and then by column."""
            by_column = (inputs(first + n * COLUMN.itemsize) for n in range(self.depth))
            return list(zip(*by_column, strict=True))

        def find_peaks(first: Value, *peaks: Value) -> Values:
            sizes = ([f.apply("abs", x) if self.signed else x for x in xs] for xs in group(first))
            tops = (reduce(Value.at_least, each) for each in sizes)
            return list(map(Value.at_least, peaks, tops))

        def pack(first: Value, place: Value) -> Values:
            for n, (values, factor) in enumerate(zip(group(first), factors, strict=True)):
                rounded = [f.reinterpret(x * factor + (ROUNDER + self.zero), I32) for x in values]
                parts = [(x & (1 << bits) - 1) << bits * at for at, x in enumerate(rounded)]
                f.store(reduce(or_, parts), place + n * lanes * I32.itemsize)
            return [place + self.vectors * lanes * I32.itemsize]

        step, least = self.depth * COLUMN.itemsize, f.constant(LEAST_PEAK, F32, lanes)
        peaks = f.loop(columns, end, step, find_peaks, [least] * self.vectors)
        most = f.splat(largest, lanes)
        factors = [most / peak for peak in peaks]
        return [*f.loop(columns, end, step, pack, [panel]), *(peak / most for peak in peaks)]

    def _multiply(
        self, f: Builder, rows: Values, start: Value, stop: Value, words: Value
    ) -> Values:
        lanes = f.target.lanes(I32)
        size = lanes * I32.itemsize

        def one_group(place: Value, at: Value, *sums: Value) -> Values:
            inputs = [f.load(place + n * size, I32, lanes) for n in self._across]
            weights = (f.splat(f.load(at + n * I32.itemsize, I32), lanes) for n in range(self.rows))
            terms = zip(sums, ((w, x) for w in weights for x in inputs), strict=True)
            return [
                at + self.rows * I32.itemsize,
                *(f.dot(s, x, w, self.kind) for s, (w, x) in terms),
            ]

        def begin(row: Value) -> Value:
            if not self.zero:
                return f.constant(0, I32, lanes)
            return f.splat(f.load(row + offset_of(self.row, "begin"), I32), lanes)

        begins = [each for each, _ in product(map(begin, rows), self._across)]
        return f.loop(start, stop, self.vectors * size, one_group, [words, *begins])

    def _finished(
        self, f: Builder, tile: Value, mask: Value, units: Values, row: Value, sums: Values
    ) -> list[tuple[Value, Value]]:
        """A row's results, each with its place."""
        lanes = f.target.lanes(I32)
        names, results = self.row.names or (), []
        given = {n: f.splat(row[self.row, n], lanes) for n in names if self.row[n] == F32}
        for n, (total, unit) in enumerate(zip(sums, units, strict=True)):
            at = n * self.covers(f.target)
            value = f.convert(total, F32) * unit * given["factor"] + given["bias"]
            if self.has_residual:
                residual = f.load(tile + row[self.row, "start"] + at, I16, lanes)
                value += f.convert(residual, F32).at_least(given["floor"])
            if self.function:
                result = stored_as(
                    FUNCTIONS[self.function](value, value) * given["out_factor"], I16
                )
            else:
                result = stored_as(value, I16, given["low"], given["high"])
            results.append((f.masked(result, mask + at), tile + row[self.row, "out"] + at))
        return results

    @property
    def _across(self) -> range:
        return range(self.vectors)
