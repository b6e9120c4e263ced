"""The kernels that make each output plane from one or two others. Lengths are in bytes."""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from prunery.engine.kernels.builder import F32, I32, Builder, Count, Number, Table, Value, Values
from prunery.engine.kernels.vector_math import FUNCTIONS

# Where an output plane and its sources lie in the arena.
ROW = np.dtype([("out", I32), ("first", I32), ("second", I32)])
# For resampling: an output pixel with the bytes of its taps, and one of the inputs that it reads.
PIXEL = np.dtype([("offset", I32), ("taps", I32), ("start", F32)])
TAP = np.dtype([("offset", I32), ("weight", F32)])


@dataclass(frozen=True)
class ElementwiseKernel:
    function: str
    spread: tuple[bool, ...]

    def build(
        self,
        f: Builder,
        arena: Value,
        *,
        rows: Table,
        end: Table,
        length: Count,
        mask: Table,
        parameter: Number,
    ) -> None:
        lanes = f.target.lanes(F32)

        def one_row(row: Value) -> None:
            out, *sources = (arena + row[ROW, name] for name in ("out", "first", "second"))
            pixels = [f.splat(f.load(source, F32), lanes) for source in sources]
            constant = f.splat(parameter, lanes)

            def one_vector(at: Value) -> None:
                operands = [
                    pixel if spread else f.load(source + at, F32, lanes)
                    for source, pixel, spread in zip(sources, pixels, self.spread, strict=False)
                ]
                result = FUNCTIONS[self.function](*[*operands, constant][:2])
                f.store(f.masked(result, mask + at), out + at)

            f.loop(0, length, f.target.vector_bytes, one_vector)

        f.loop(rows, end, ROW.itemsize, one_row)


@dataclass(frozen=True)
class StridedKernel:
    """A line's last vector spills zeros into the next line, which is written afterwards."""

    number: np.dtype
    stride: int
    window: tuple[int, int]

    def build(
        self,
        f: Builder,
        arena: Value,
        *,
        rows: Table,
        end: Table,
        height: Count,
        width: Count,
        pitch: Count,
        source_pitch: Count,
        source_step: Count,
        mask: Table,
    ) -> None:
        wide = f.target.lanes(self.number) * self.stride

        def one_line(_number: Value, out: Value, source: Value) -> Values:
            lines = [source + source_pitch * y for y in range(self.window[0])]

            def one_vector(at: Value) -> None:
                start = at * self.stride
                values = [
                    f.load(line + start + x * self.number.itemsize, self.number, wide)
                    for line in lines
                    for x in range(self.window[1])
                ]
                largest = functools.reduce(Value.at_least, values)
                f.store(f.masked(f.pick(largest, range(0, wide, self.stride)), mask + at), out + at)

            f.loop(0, width, f.target.vector_bytes, one_vector)
            return out + pitch, source + source_step

        def one_row(row: Value) -> None:
            f.loop(0, height, 1, one_line, [arena + row[ROW, "out"], arena + row[ROW, "first"]])

        f.loop(rows, end, ROW.itemsize, one_row)


@dataclass(frozen=True)
class MeanKernel:
    def build(
        self, f: Builder, arena: Value, *, rows: Table, end: Table, length: Count, factor: Number
    ) -> None:
        lanes = f.target.lanes(F32)

        def one_row(row: Value) -> None:
            source = arena + row[ROW, "first"]
            (sums,) = f.loop(
                source,
                source + length,
                f.target.vector_bytes,
                lambda at, total: [total + f.load(at, F32, lanes)],
                [f.constant(0, F32, lanes)],
            )
            total = functools.reduce(operator.add, [f.pick(sums, [n]) for n in range(lanes)])
            f.store(total * factor, arena + row[ROW, "out"])

        f.loop(rows, end, ROW.itemsize, one_row)


@dataclass(frozen=True)
class ResampleKernel:
    takes_max: bool

    def build(
        self,
        f: Builder,
        arena: Value,
        *,
        rows: Table,
        end: Table,
        pixels: Table,
        pixels_end: Table,
        taps: Table,
    ) -> None:
        def one_row(row: Value) -> None:
            out, source = arena + row[ROW, "out"], arena + row[ROW, "first"]

            def one_tap(tap: Value, total: Value) -> Values:
                value = f.load(source + tap[TAP, "offset"], F32)
                if self.takes_max:
                    return [value.at_least(total)]
                return [total + value * tap[TAP, "weight"]]

            def one_pixel(pixel: Value, first: Value) -> Values:
                last = first + pixel[PIXEL, "taps"]
                (total,) = f.loop(first, last, TAP.itemsize, one_tap, [pixel[PIXEL, "start"]])
                f.store(total, out + pixel[PIXEL, "offset"])
                return [last]

            f.loop(pixels, pixels_end, PIXEL.itemsize, one_pixel, [taps])

        f.loop(rows, end, ROW.itemsize, one_row)


@dataclass(frozen=True)
class ConstantKernel:
    """Copies stored planes, borders and all."""

    def build(
        self, f: Builder, arena: Value, *, rows: Table, end: Table, length: Count, planes: Table
    ) -> None:
        def one_row(row: Value, plane: Value) -> Values:
            out = arena + row[ROW, "out"]

            def one_vector(at: Value) -> None:
                f.store(f.load(plane + at, F32, f.target.lanes(F32)), out + at)

            f.loop(0, length, f.target.vector_bytes, one_vector)
            return [plane + length]

        f.loop(rows, end, ROW.itemsize, one_row, [planes])
