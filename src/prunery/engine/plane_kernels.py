"""The kernels that make each output plane from one or two others.

Each takes a table of rows first: the byte offsets of an output and of its sources.
"""

import functools
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from prunery.engine import vector_math
from prunery.engine.codegen import F32, I32, I64, POINTER, Function, Values


def _planes(f: Function, arena: Any, row: Any, count: int) -> list[Any]:
    return [f.at(arena, f.index(row, 4 * n)) for n in range(count)]


@dataclass(frozen=True)
class ElementwiseKernel:
    kind: str
    spread: tuple[bool, ...]

    def build(self, f: Function) -> None:
        arena, rows, end, length, mask, parameter = f.arguments(POINTER, POINTER, I64, POINTER, F32)

        def one_row(row: Any) -> None:
            out, *sources = _planes(f, arena, row, 1 + len(self.spread))
            pixels = [f.splat(f.load(F32, source)) for source in sources]
            constant = f.splat(parameter)

            def one_vector(at: Any) -> None:
                operands = [
                    pixel if spread else f.load(f.vector, source, at)
                    for source, pixel, spread in zip(sources, pixels, self.spread, strict=True)
                ]
                result = vector_math.apply(f, self.kind, *[*operands, constant][:2])
                f.store(f.masked(result, f.load(f.integers, mask, at)), out, at)

            f.loop(0, length, f.vector_bytes, one_vector)

        f.loop(rows, end, 4 * (1 + len(self.spread)), one_row)


@dataclass(frozen=True)
class StridedKernel:
    """A line's last vector spills zeros into the next line, which is written afterwards."""

    stride: int
    window: tuple[int, int]

    def build(self, f: Function) -> None:
        arena, rows, end, height, width, pitch, source_pitch, source_step, mask = f.arguments(
            POINTER, POINTER, I64, I64, I64, I64, I64, POINTER
        )
        wide = ir.VectorType(F32, f.lanes * self.stride)
        picks = ir.Constant(f.integers, list(range(0, f.lanes * self.stride, self.stride)))

        def one_line(_number: Any, out: Any, source: Any) -> Values:
            lines = [f.at(source, f.times(source_pitch, y)) for y in range(self.window[0])]

            def one_vector(at: Any) -> None:
                start = f.times(at, self.stride)
                values = [
                    f.load(wide, line, start, 4 * x)
                    for line in lines
                    for x in range(self.window[1])
                ]
                largest = functools.reduce(f.at_least, values)
                result = f.ir.shuffle_vector(largest, largest, picks)
                f.store(f.masked(result, f.load(f.integers, mask, at)), out, at)

            f.loop(0, width, f.vector_bytes, one_vector)
            return f.at(out, pitch), f.at(source, source_step)

        def one_row(row: Any) -> None:
            f.loop(0, height, 1, one_line, _planes(f, arena, row, 2))

        f.loop(rows, end, 8, one_row)


@dataclass(frozen=True)
class MeanKernel:
    def build(self, f: Function) -> None:
        arena, rows, end, length, scale = f.arguments(POINTER, POINTER, I64, F32)

        def one_row(row: Any) -> None:
            out, source = _planes(f, arena, row, 2)
            (sums,) = f.loop(
                0,
                length,
                f.vector_bytes,
                lambda at, total: [f.ir.fadd(total, f.load(f.vector, source, at))],
                [f.splat(0.0)],
            )
            lanes = [f.ir.extract_element(sums, I32(lane)) for lane in range(f.lanes)]
            f.store(f.ir.fmul(functools.reduce(f.ir.fadd, lanes), scale), out)

        f.loop(rows, end, 8, one_row)


@dataclass(frozen=True)
class ResampleKernel:
    """A pixel is an offset, a first value and its entries' bytes; an entry, offset and weight."""

    takes_max: bool

    def build(self, f: Function) -> None:
        arena, rows, end, pixels, pixels_end, entries = f.arguments(*[POINTER] * 5)

        def one_row(row: Any) -> None:
            out, source = _planes(f, arena, row, 2)

            def one_entry(entry: Any, total: Any) -> Values:
                value = f.load(F32, source, f.index(entry))
                if self.takes_max:
                    return [f.at_least(value, total)]
                return [f.ir.fadd(total, f.ir.fmul(value, f.load(F32, entry, 4)))]

            def one_pixel(pixel: Any, first: Any) -> Values:
                last = f.at(first, f.index(pixel, 8))
                (total,) = f.loop(first, last, 8, one_entry, [f.load(F32, pixel, 4)])
                f.store(total, out, f.index(pixel))
                return [last]

            f.loop(pixels, pixels_end, 12, one_pixel, [entries])

        f.loop(rows, end, 8, one_row)
