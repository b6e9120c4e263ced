"""The kernel behind every convolution and linear layer, sparse or dense."""

from dataclasses import dataclass
from typing import Any

from prunery.engine.codegen import F32, I32, I64, POINTER, Function, Values
from prunery.engine.geometry import LINE

# A segment's header is its entries' bytes and these flags; then, for each of its rows, the
# output's offset, the offset to start from, the bias and the floor.
STARTS_FROM_PLANE, FINISHES = 1, 2
HEADER_WORDS, ROW_WORDS = 2, 4
# The sparse kernel reads this many headers ahead, so a table has as many spare ones at its end.
LOOK_AHEAD = 2


@dataclass(frozen=True)
class SumsKernel:
    """Keeps a tile of `rows` x `vectors` in registers while it runs through a segment's entries.

    An entry is an input's offset and a weight for each row. The sparse kernel has one row.
    Narrow tiles use several `sets` of accumulators, to hide the latency of a multiply-add.
    """

    rows: int
    vectors: int
    sets: int
    clips_above: bool

    def build(self, f: Function) -> None:
        arena, headers, end, sweep, entries, first, last, mask = f.arguments(
            POINTER, POINTER, I64, POINTER, I64, I64, POINTER
        )
        header_bytes = 4 * (HEADER_WORDS + ROW_WORDS * self.rows)
        bounds = f.at(f.function.args[1], 7 * 8)

        def one_sweep(start: Any, entries: Any) -> Values:
            stop = f.at(start, sweep)
            stop = f.ir.select(f.ir.icmp_unsigned("<", stop, end), stop, end)

            def one_tile(position: Any, _reached: Any) -> Values:
                tile, tile_mask = f.at(arena, position), f.at(mask, position)
                return f.loop(
                    start,
                    stop,
                    header_bytes,
                    lambda header, at: [self._segment(f, tile, tile_mask, bounds, header, at)],
                    [entries],
                )

            return f.loop(first, last, self.vectors * f.vector_bytes, one_tile, [entries])

        f.loop(headers, end, sweep, one_sweep, [entries])

    def _segment(
        self, f: Function, tile: Any, mask: Any, bounds: Any, header: Any, entries: Any
    ) -> Any:
        across = range(0, self.vectors * f.vector_bytes, f.vector_bytes)
        rows = [f.at(header, 4 * (HEADER_WORDS + ROW_WORDS * row)) for row in range(self.rows)]
        flags, end = f.load(I32, header, 4), f.at(entries, f.index(header))

        if self.rows == 1:
            # Short segments hop between more planes than the processor's prefetcher follows.
            coming = f.at(tile, f.index(rows[0], 4 * (HEADER_WORDS + ROW_WORDS) * LOOK_AHEAD))
            for line in range(0, self.vectors * f.vector_bytes, 4 * LINE):
                f.prefetch(f.at(coming, line))

        def flagged(flag: int) -> Any:
            return f.ir.icmp_unsigned("!=", f.ir.and_(flags, I32(flag)), I32(0))

        biases = [f.splat(f.load(F32, row, 8)) for row in rows]

        def from_planes() -> Values:
            sums = []
            for row, bias in zip(rows, biases, strict=True):
                plane, floor = f.at(tile, f.index(row, 4)), f.splat(f.load(F32, row, 12))
                sums += [
                    f.ir.fadd(f.at_least(f.load(f.vector, plane, at), floor), bias) for at in across
                ]
            return sums

        sums = f.when(flagged(STARTS_FROM_PLANE), from_planes, [b for b in biases for _ in across])
        sums = self._accumulate(f, tile, entries, end, sums)

        def finished() -> Values:
            # Loaded here, since held across the loop they would take accumulators' registers.
            low = f.splat(f.load(F32, bounds))
            clipped = [f.at_least(each, low) for each in sums]
            if self.clips_above:
                high = f.splat(f.load(F32, bounds, 8))
                clipped = [f.at_most(each, high) for each in clipped]
            masks = [*across] * self.rows
            return [
                f.masked(each, f.load(f.integers, mask, at))
                for each, at in zip(clipped, masks, strict=True)
            ]

        results = iter(f.when(flagged(FINISHES), finished, sums))
        for row in rows:
            plane = f.at(tile, f.index(row))
            for at in across:
                f.store(next(results), plane, at)
        return end

    def _accumulate(self, f: Function, tile: Any, start: Any, end: Any, sums: Values) -> Values:
        entry_bytes, size = 4 * (1 + self.rows), len(sums)

        def add_entries(first: Any, *running: Any) -> Values:
            before, after = iter(running), []
            for entry in (f.at(first, entry_bytes * n) for n in range(self.sets)):
                plane = f.at(tile, f.index(entry))
                inputs = [f.load(f.vector, plane, f.vector_bytes * n) for n in range(self.vectors)]
                for row in range(self.rows):
                    weight = f.splat(f.load(F32, entry, 4 + 4 * row))
                    after += [f.fma(weight, each, next(before)) for each in inputs]
            return after

        spare = [f.splat(0.0)] * (size * (self.sets - 1))
        running = f.loop(start, end, entry_bytes * self.sets, add_entries, [*sums, *spare])
        totals = list(running[:size])
        for number, each in enumerate(running[size:]):
            totals[number % size] = f.ir.fadd(totals[number % size], each)
        return totals
