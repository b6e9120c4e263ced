"""The kernel behind every convolution and linear layer, sparse or dense."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prunery.engine.kernels.builder import I32, Builder, Count, Table, Value, Values, offset_of
from prunery.engine.target import LINE

# A segment's flags.
STARTS_FROM_PLANE, FINISHES = 1, 2
# The sparse kernel reads this many segments ahead, so a table has as many spare ones at its end.
LOOK_AHEAD = 2


@dataclass(frozen=True)
class SumsKernel:
    """Keeps a tile of `rows` x `vectors` in registers while it runs through a segment's entries.

    The sparse kernel has one row. Narrow tiles use several `sets` of accumulators, to hide the
    latency of a multiply-add.
    """

    number: np.dtype
    rows: int
    vectors: int
    sets: int
    clips_above: bool

    @cached_property
    def row(self) -> np.dtype:
        """out = clip(max(start, floor) + bias + the entries, low, high)"""
        numbers = ("bias", "floor", "low", "high")[: 3 + self.clips_above]
        return np.dtype([("out", I32), ("start", I32), *((n, self.number) for n in numbers)])

    @cached_property
    def segment(self) -> np.dtype:
        return np.dtype([("bytes", I32), ("flags", I32), ("rows", self.row, (self.rows,))])

    @cached_property
    def entry(self) -> np.dtype:
        return np.dtype([("offset", I32), ("weights", self.number, (self.rows,))])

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

        def by_vector(name: str) -> Values:
            splats = [f.splat(row[self.row, name], lanes) for row in rows]
            return [splat for splat in splats for _ in across]

        def places(name: str) -> Values:
            planes = [tile + row[self.row, name] for row in rows]
            return [plane + at for plane in planes for at in across]

        def from_planes() -> Values:
            starts = zip(places("start"), by_vector("floor"), biases, strict=True)
            return [f.load(at, self.number, lanes).at_least(low) + b for at, low, b in starts]

        def finished() -> Values:
            clipped = list(map(Value.at_least, sums, by_vector("low")))
            if self.clips_above:
                clipped = list(map(Value.at_most, clipped, by_vector("high")))
            return list(map(f.masked, clipped, [mask + at for at in across] * self.rows))

        biases = by_vector("bias")
        starts = f.when(flags & STARTS_FROM_PLANE, from_planes, biases)
        sums = self._accumulate(f, tile, entries, end, starts)
        results = f.when(flags & FINISHES, finished, sums)
        for result, place in zip(results, places("out"), strict=True):
            f.store(result, place)
        return end

    def _accumulate(
        self, f: Builder, tile: Value, start: Value, end: Value, sums: Values
    ) -> Values:
        number, size, lanes = self.number, len(sums), f.target.lanes(self.number)
        across = range(0, self.vectors * f.target.vector_bytes, f.target.vector_bytes)

        def add_entries(first: Value, *running: Value) -> Values:
            before, after = iter(running), []
            for entry in (first + self.entry.itemsize * n for n in range(self.sets)):
                plane = tile + entry[self.entry, "offset"]
                inputs = [f.load(plane + at, number, lanes) for at in across]
                weights = entry + offset_of(self.entry, "weights")
                for row in range(self.rows):
                    weight = f.splat(f.load(weights + row * number.itemsize, number), lanes)
                    after += [weight.times_plus(each, next(before)) for each in inputs]
            return after

        spare = [f.constant(0, number, lanes)] * (size * (self.sets - 1))
        running = f.loop(start, end, self.entry.itemsize * self.sets, add_entries, [*sums, *spare])
        totals = list(running[:size])
        for n, each in enumerate(running[size:]):
            totals[n % size] += each
        return totals
