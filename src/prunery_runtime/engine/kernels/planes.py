"""The kernels that make each output plane from one or two others. Lengths are in bytes."""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from prunery_runtime.engine.kernels.builder import (
    F32,
    I16,
    I32,
    Builder,
    Count,
    Number,
    Table,
    Value,
    Values,
)
from prunery_runtime.engine.kernels.vector_math import FUNCTIONS, ROUNDER
from prunery_runtime.engine.target import LINE

# Where an output plane and its sources lie in the arena.
ROW = np.dtype([("out", I32), ("first", I32), ("second", I32)])
# The same, with what each one's values are multiplied by on their way to or from float32.
SCALED_ROW = np.dtype(
    [*ROW.descr, *((f"{name}_factor", F32) for name in ("out", "first", "second"))]
)
# For resampling: an output pixel with the bytes of its taps, and one of the inputs that it reads.
PIXEL = np.dtype([("offset", I32), ("taps", I32), ("start", F32)])
TAP = np.dtype([("offset", I32), ("weight", F32)])


# The mean adds up this many lanes on every processor, so that its last bits are the same on all.
MEAN_LANES = LINE // F32.itemsize


def stored_as(
    value: Value, number: np.dtype, low: Value | int = -32768, high: Value | int = 32767
) -> Value:
    """A float, rounded to the nearest and saturated if `number` is an integer."""
    if number == F32:
        return value
    rounded = value.at_least(low).at_most(high) + ROUNDER
    return value.builder.convert(value.builder.reinterpret(rounded, I32), I16)


@dataclass(frozen=True)
class ElementwiseKernel:
    """`numbers` are the types of the output and of each operand. `length` counts values."""

    function: str
    spread: tuple[bool, ...]
    numbers: tuple[np.dtype, ...]
    # A pixel is then a whole vector, with a lane for each image.
    stacked: bool = False

    @property
    def row(self) -> np.dtype:
        return SCALED_ROW if I16 in self.numbers else ROW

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
        numbers = dict(zip(("out", "first", "second"), self.numbers, strict=False))
        spread = dict(zip(("first", "second"), self.spread, strict=False))

        def pixel(at: Value, number: np.dtype) -> Value:
            return f.load(at, number, lanes) if self.stacked else f.splat(f.load(at, number), lanes)

        def one_row(row: Value) -> None:
            planes = {name: arena + row[self.row, name] for name in numbers}
            scaled = [name for name, number in numbers.items() if number == I16]
            factors = {n: f.splat(row[self.row, f"{n}_factor"], lanes) for n in scaled}
            pixels = {n: pixel(planes[n], numbers[n]) for n in spread if spread[n]}
            constant = f.splat(parameter, lanes)

            def rescaled(name: str, value: Value) -> Value:
                return f.convert(value, F32) * factors[name] if name in factors else value

            def one_vector(position: Value) -> None:
                at = {name: position * number.itemsize for name, number in numbers.items()}
                operands = [
                    rescaled(n, pixels.get(n) or f.load(planes[n] + at[n], numbers[n], lanes))
                    for n in spread
                ]
                result = rescaled("out", FUNCTIONS[self.function](*[*operands, constant][:2]))
                result = f.masked(stored_as(result, numbers["out"]), mask + at["out"])
                f.store(result, planes["out"] + at["out"])

            f.loop(0, length, lanes, one_vector)

        f.loop(rows, end, self.row.itemsize, one_row)


@dataclass(frozen=True)
class StridedKernel:
    """A line's last vector spills zeros into the next line, which is written afterwards.

    Where a narrow copy's `steps` are given, the values from one line to the next in the output and
    in the source, a vector takes several lines. `plane_mask` then serves in place of the line's.
    """

    number: np.dtype
    stride: int
    window: tuple[int, int]
    steps: tuple[int, int] | None = None
    row = ROW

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
        plane_mask: Table,
    ) -> None:
        lanes = f.target.lanes(self.number)
        wide = lanes * self.stride
        along, down = self.steps or (lanes, wide)
        together = min(lanes // along, (wide - self.stride * along) // down + 1)

        def several_lines(at: Value, out: Value, source: Value) -> Values:
            picks = (
                min(n // along * down + n % along * self.stride, wide - 1) for n in range(lanes)
            )
            lines = f.pick(f.load(source, self.number, wide), list(picks))
            f.store(f.masked(lines, plane_mask + at), out + at)
            return [out, source + source_step * together]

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
            planes = [arena + row[ROW, "out"], arena + row[ROW, "first"]]
            if together > 1:
                f.loop(0, height * pitch, pitch * together, several_lines, planes)
            else:
                f.loop(0, height, 1, one_line, planes)

        f.loop(rows, end, ROW.itemsize, one_row)


def added_by_halves(values: Values) -> Value:
    """The upper half onto the lower, again and again. Those short of a power of two count as 0."""
    while len(values) > 1:
        half = 1 << (len(values) - 1).bit_length() - 1
        values = [*map(operator.add, values, values[half:]), *values[len(values) - half : half]]
    return values[0]


@dataclass(frozen=True)
class MeanKernel:
    """Gives float32, whatever the `number` that it reads."""

    number: np.dtype
    row = SCALED_ROW

    def build(self, f: Builder, arena: Value, *, rows: Table, end: Table, length: Count) -> None:
        lanes, size = f.target.lanes(F32), self.number.itemsize
        across = range(0, MEAN_LANES * size, lanes * size)

        def add_line(line: Value, *sums: Value) -> Values:
            values = [f.convert(f.load(line + at, self.number, lanes), F32) for at in across]
            return list(map(operator.add, sums, values))

        def one_row(row: Value) -> None:
            source, zeros = (
                arena + row[self.row, "first"],
                [f.constant(0, F32, lanes)] * len(across),
            )
            sums = f.loop(source, source + length, MEAN_LANES * size, add_line, zeros)
            total = added_by_halves(sums)
            for shift in range(1, lanes.bit_length()):
                total += f.slide(total, total, lanes >> shift)
            total = f.pick(total, [0])
            f.store(total * row[self.row, "first_factor"], arena + row[self.row, "out"])

        f.loop(rows, end, self.row.itemsize, one_row)


@dataclass(frozen=True)
class ResampleKernel:
    number: np.dtype
    takes_max: bool
    images: int = 1
    row = ROW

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
                value = f.convert(
                    f.load(source + tap[TAP, "offset"], self.number, self.images), F32
                )
                if self.takes_max:
                    return [value.at_least(total)]
                return [total + value * f.splat(tap[TAP, "weight"], self.images)]

            def one_pixel(pixel: Value, first: Value) -> Values:
                last = first + pixel[PIXEL, "taps"]
                (total,) = f.loop(
                    first,
                    last,
                    TAP.itemsize,
                    one_tap,
                    [f.splat(pixel[PIXEL, "start"], self.images)],
                )
                f.store(stored_as(total, self.number), out + pixel[PIXEL, "offset"])
                return [last]

            f.loop(pixels, pixels_end, PIXEL.itemsize, one_pixel, [taps])

        f.loop(rows, end, ROW.itemsize, one_row)


@dataclass(frozen=True)
class ConstantKernel:
    """Copies stored planes, borders and all."""

    row = ROW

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
