"""The general kernel of convolutions and linear layers: a load and a product for each weight."""

import itertools
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from prunery_runtime.engine.kernels.activation import Activation
from prunery_runtime.engine.kernels.builder import (
    I16,
    I32,
    U16,
    Builder,
    Count,
    Table,
    Value,
    Values,
    offset_of,
)
from prunery_runtime.engine.target import LINE, Target

# A segment's flags.
STARTS_FROM_PLANE, CONTINUES, FINISHES = 1, 2, 4
# The sparse kernel reads this many segments ahead, so a table has as many spare ones at its end.
LOOK_AHEAD = 2
# Wider ones measured up to 7% slower on AVX-512.
_WIDEST_INT16_TILE = 13


@dataclass(frozen=True)
class SumsKernel:
    """Keeps a tile of `rows` x `vectors` in registers while it runs through a segment's entries.

    The sparse kernel has one row. On small planes, entries come in a `group` whose products are
    added apart, to hide an addition's latency. `near` entries count values from the segment's base,
    in half the bits: on small planes, reading the tables takes as long as the arithmetic.
    """

    number: np.dtype
    rows: int
    vectors: int
    group: int
    activation: Activation
    near: bool = False

    def widest(self, target: Target) -> int:
        if self.rows > 1:
            return target.dense_tile[1]
        return (
            min(target.sparse_tile, _WIDEST_INT16_TILE)
            if self.number == I16
            else target.sparse_tile
        )

    def covers(self, target: Target) -> int:
        return target.vector_bytes

    @cached_property
    def row(self) -> np.dtype:
        """out = activation(max(start, floor) + bias + the entries)"""
        numbers = ("bias", "floor", *self.activation.fields)
        return np.dtype([("out", I32), ("start", I32), *((n, self.number) for n in numbers)])

    @cached_property
    def segment(self) -> np.dtype:
        base = [("base", I32)] * self.near
        flags = I32 if self.number.itemsize == 4 else U16
        return np.dtype([("bytes", I32), *base, ("flags", flags), ("rows", self.row, (self.rows,))])

    @cached_property
    def entry(self) -> np.dtype:
        return np.dtype(
            [("offset", U16 if self.near else I32), ("weights", self.number, (self.rows,))]
        )

    def build(
        self,
        f: Builder,
        arena: Value,
        *,
        segments: Table,
        end: Table,
        sweep: Count,
        entries: Table,
        first: Count,
        last: Count,
        mask: Table,
    ) -> None:
        """Each `sweep` bytes of segments go over the tiles from `first` to `last`, in turn."""

        def one_sweep(start: Value, entries: Value) -> Values:
            stop = (start + sweep).at_most(end)

            def one_tile(position: Value, _reached: Value) -> Values:
                tile, tile_mask = arena + position, mask + position

                def one_segment(segment: Value, at: Value) -> Values:
                    return [self._segment(f, tile, tile_mask, segment, at)]

                return f.loop(start, stop, self.segment.itemsize, one_segment, [entries])

            return f.loop(first, last, self.vectors * f.target.vector_bytes, one_tile, [entries])

        f.loop(segments, end, sweep, one_sweep, [entries])

    def _segment(
        self, f: Builder, tile: Value, mask: Value, segment: Value, entries: Value
    ) -> Value:
        lanes, width = f.target.lanes(self.number), self.vectors * f.target.vector_bytes
        across = range(0, width, f.target.vector_bytes)
        first_row = segment + offset_of(self.segment, "rows")
        rows = [first_row + n * self.row.itemsize for n in range(self.rows)]
        flags, end = segment[self.segment, "flags"], entries + segment[self.segment, "bytes"]

        if self.rows == 1:
            # Short segments hop between more planes than the processor's prefetcher follows.
            coming = tile + (first_row + LOOK_AHEAD * self.segment.itemsize)[self.row, "out"]
            for line in range(0, width, LINE):
                f.prefetch(coming + line)

        def field(row: Value, name: str) -> Value:
            return f.splat(row[self.row, name], lanes)

        def by_vector(name: str) -> Values:
            return [splat for splat in (field(row, name) for row in rows) for _ in across]

        def places(name: str) -> Values:
            planes = [tile + row[self.row, name] for row in rows]
            return [plane + at for plane in planes for at in across]

        def from_planes() -> Values:
            starts = zip(places("start"), by_vector("floor"), biases, strict=True)
            return [f.load(at, self.number, lanes).at_least(low) + b for at, low, b in starts]

        def so_far() -> Values:
            return [f.load(at, self.number, lanes) for at in places("out")]

        def finished() -> Values:
            by_row = (self.activation.apply(partial(field, row)) for row in rows)
            functions = (function for function in by_row for _ in across)
            return [f.masked(g(x), at) for g, x, at in zip(functions, sums, masks, strict=True)]

        biases, masks = by_vector("bias"), [mask + at for at in across] * self.rows
        starts = f.when(flags & STARTS_FROM_PLANE, from_planes, biases)
        if self.rows == 1:
            starts = f.when(flags & CONTINUES, so_far, starts)
        origin = tile + segment[self.segment, "base"] if self.near else tile
        sums = self._accumulate(f, origin, entries, end, starts)
        # Even an unfinished sum must leave zeros past the plane's end, in the next one's margin.
        results = f.when(flags & FINISHES, finished, [*sums[:-1], f.masked(sums[-1], masks[-1])])
        for result, place in zip(results, places("out"), strict=True):
            f.store(result, place)
        return end

    def _accumulate(
        self, f: Builder, tile: Value, start: Value, end: Value, sums: Values
    ) -> Values:
        number, lanes = self.number, f.target.lanes(self.number)
        across = range(0, self.vectors * f.target.vector_bytes, f.target.vector_bytes)

        def terms(entry: Value) -> list[tuple[Value, Value]]:
            offset = entry[self.entry, "offset"]
            plane = tile + (offset * number.itemsize if self.near else offset)
            inputs = [f.load(plane + at, number, lanes) for at in across]
            first = entry + offset_of(self.entry, "weights")
            weights = [f.load(first + row * number.itemsize, number) for row in range(self.rows)]
            return list(itertools.product([f.splat(each, lanes) for each in weights], inputs))

        def add_entries(first: Value, *running: Value) -> Values:
            head, *others = (terms(first + self.entry.itemsize * n) for n in range(self.group))
            apart = [weight * x for weight, x in head] if others else running
            for each in others or [head]:
                apart = [w.times_plus(x, total) for (w, x), total in zip(each, apart, strict=True)]
            return list(map(Value.__add__, running, apart)) if others else apart

        return f.loop(start, end, self.entry.itemsize * self.group, add_entries, sums)
