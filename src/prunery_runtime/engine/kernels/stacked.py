"""The kernels that only planes of several images need. A pixel is a vector of them."""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from prunery_runtime.engine.kernels.builder import F32, I32, INDEX, Builder, Count, Table, Value
from prunery_runtime.engine.kernels.planes import MEAN_LANES, ROW, SCALED_ROW, added_by_halves


@dataclass(frozen=True)
class InterleaveKernel:
    """The arena holds the image's number in its first four bytes, which no plane reaches."""

    number: np.dtype
    images: int
    row = ROW

    def build(self, f: Builder, arena: Value, *, rows: Table, end: Table, length: Count) -> None:
        size = self.number.itemsize
        lane = arena + f.convert(f.load(arena, I32), INDEX) * size

        def one_row(row: Value) -> None:
            out, source = lane + row[ROW, "out"], arena + row[ROW, "first"]

            def one_pixel(at: Value) -> None:
                f.store(f.load(source + at, self.number), out + at * self.images)

            f.loop(0, length, size, one_pixel)

        f.loop(rows, end, ROW.itemsize, one_row)


@dataclass(frozen=True)
class StackedMeanKernel:
    """Adds up in the order of `MeanKernel`, so that an image gets the same bits in any batch."""

    number: np.dtype
    images: int
    pixels: int
    row = SCALED_ROW

    def build(self, f: Builder, arena: Value, *, rows: Table, end: Table) -> None:
        add, cell = (
            functools.partial(functools.reduce, operator.add),
            self.images * self.number.itemsize,
        )

        def one_row(row: Value) -> None:
            source = arena + row[self.row, "first"]
            loads = (
                f.load(source + n * cell, self.number, self.images) for n in range(self.pixels)
            )
            values = [f.convert(each, F32) for each in loads]
            lanes = range(min(MEAN_LANES, self.pixels))
            total = added_by_halves([add(values[n::MEAN_LANES]) for n in lanes])
            factor = f.splat(row[self.row, "first_factor"], self.images)
            f.store(total * factor, arena + row[self.row, "out"])

        f.loop(rows, end, self.row.itemsize, one_row)
