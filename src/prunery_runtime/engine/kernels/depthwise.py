"""Depthwise convolutions, on planes that need no border between their rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prunery_runtime.engine.kernels.activation import Activation
from prunery_runtime.engine.kernels.builder import (
    I32,
    INDEX,
    Builder,
    Count,
    Table,
    Value,
    Values,
    offset_of,
)

# With more taps than this, the weights do not stay in registers.
_MOST_TAPS_HELD = 9


@dataclass(frozen=True)
class DepthwiseKernel:
    """`window` has each tap's source plane, and how far down and across from the output it reads.

    Each column of the window is summed where it stands, so one load serves a whole row of taps. The
    sums are then slid into place, and masked where they have come from a neighbouring row.
    """

    number: np.dtype
    window: tuple[tuple[int, int, int], ...]
    activation: Activation

    @cached_property
    def columns(self) -> list[int]:
        """In the order of their masks."""
        return sorted({0, *(across for _, _, across in self.window)})

    @cached_property
    def row(self) -> np.dtype:
        sources = 1 + max(source for source, _, _ in self.window)
        numbers = [(name, self.number) for name in ("bias", *self.activation.fields)]
        weights = ("weights", self.number, (len(self.window),))
        return np.dtype([("out", I32), ("sources", I32, (sources,)), *numbers, weights])

    def build(
        self,
        f: Builder,
        arena: Value,
        *,
        rows: Table,
        end: Table,
        pitch: Count,
        length: Count,
        masks: Table,
        mask_bytes: Count,
    ) -> None:
        # Without vectors, a slide may reach further than a word holds.
        lanes = max(
            f.target.lanes(self.number), 1 << (max(map(abs, self.columns)) - 1).bit_length()
        )
        mask_of = {across: masks + mask_bytes * n for n, across in enumerate(self.columns)}
        step, zero = lanes * self.number.itemsize, f.constant(0, self.number, lanes)
        sides = [across for across in self.columns if across]

        def one_row(row: Value) -> None:
            def field(name: str, index: int = 0) -> Value:
                place = row + (offset_of(self.row, name) + index * self.number.itemsize)
                return f.splat(f.load(place, self.number), lanes)

            def source_at(index: int) -> Value:
                place = row + (offset_of(self.row, "sources") + index * I32.itemsize)
                return f.convert(f.load(place, I32), INDEX)

            out, activate = arena + row[self.row, "out"], self.activation.apply(field)
            lines = {
                (source, down): arena + source_at(source) + pitch * down
                for source, down in dict.fromkeys(tap[:2] for tap in self.window)
            }
            taps = range(len(self.window))
            held = [field("weights", n) for n in taps] if len(taps) <= _MOST_TAPS_HELD else []

            def column_sums(at: Value, before: Values) -> Values:
                """A vector's sum but for the columns to its right, and then each side's own sum."""
                loads = {key: f.load(line + at, self.number, lanes) for key, line in lines.items()}
                sums = {0: field("bias")}
                for n, (source, down, across) in enumerate(self.window):
                    weight, x = held[n] if held else field("weights", n), loads[source, down]
                    sums[across] = (
                        weight.times_plus(x, sums[across]) if across in sums else weight * x
                    )
                for across, earlier in zip(sides, before, strict=True):
                    if across < 0:
                        slid = f.slide(earlier, sums[across], lanes + across)
                        sums[0] += f.masked(slid, mask_of[across] + at)
                return [sums[0], *(sums[across] for across in sides)]

            def finish(at: Value, total: Value, own: Values, after: Values) -> None:
                for across, first, second in zip(sides, own, after, strict=True):
                    if across > 0:
                        total += f.masked(f.slide(first, second, across), mask_of[across] + at)
                f.store(f.masked(activate(total), mask_of[0] + at), out + at)

            def one_vector(at: Value, _before: Value, total: Value, *own: Value) -> Values:
                following = column_sums(at, own)
                finish(at + -step, total, own, following[1:])
                return [at, *following]

            start, zeros = f.constant(0, INDEX), [zero] * len(sides)
            carried = [start, *column_sums(start, zeros)]
            last, total, *own = f.loop(step, length, step, one_vector, carried)
            finish(last, total, own, zeros)

        f.loop(rows, end, self.row.itemsize, one_row)
