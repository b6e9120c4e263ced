"""Kernels as C. A value is one variable for each vector, or for each lane where there are none."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from prunery_runtime.engine.kernels.builder import (
    F32,
    I16,
    I32,
    INDEX,
    POINTER,
    U16,
    Builder,
    Kernel,
    Value,
    Values,
    argument_kinds,
)
from prunery_runtime.engine.target import Target

_STORED = {F32: "float", I16: "int16_t", U16: "uint16_t", I32: "int32_t", INDEX: "ptrdiff_t"}
_SCALARS = _STORED | {I16: "int32_t", POINTER: "bytes"}
_VECTORS = {F32: "floats", I16: "shorts", I32: "words"}
_COMMON = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "shl": "{0} << {1}",
    "mullo": "{0} * {1}",
}
_ON_SCALARS = _COMMON | {
    "max": "{1} > {0} ? {1} : {0}",
    "min": "{1} < {0} ? {1} : {0}",
    "fma": "{0} * {1} + {2}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "sqrt": "sqrtf({0})",
    "log": "logf({0})",
    # An int may have only 16 bits.
    "add int16": "SATURATED((int32_t){0} + {1})",
    "mul int16": "((int32_t){0} * {1} + 16384) >> 15",
    # Overflow is only defined without a sign.
    "add int32": "(int32_t)((uint32_t){0} + (uint32_t){1})",
    "shl int32": "(int32_t)((uint32_t){0} << {1})",
    "high_bytes": "HIGH_BYTES({0})",
    "dot": "DOT_PAIR({0}, {1}, {2})",
}
# The capitals are each instruction set's macros.
_ON_VECTORS = _COMMON | {
    "max": "MAX_FLOATS({0}, {1})",
    "min": "MIN_FLOATS({0}, {1})",
    "fma": "FMA({0}, {1}, {2})",
    "abs": "(floats)((words){0} & 0x7fffffffu)",
    "sqrt": "SQRT({0})",
    "high_bytes": "(words)((shorts){0} >> 8)",
    "dot": "DOT_PAIRS({0}, {1}, {2})",
    "add int16": "ADD_SHORTS({0}, {1})",
    "mul int16": "MUL_SHORTS({0}, {1})",
    "max int16": "MAX_SHORTS({0}, {1})",
    "min int16": "MIN_SHORTS({0}, {1})",
}
_NAME = re.compile(r"\b[a-z_]+\d*\b")


def literal(number: float, kind: np.dtype) -> str:
    return f"{np.format_float_scientific(F32.type(number))}f" if kind == F32 else str(int(number))


def _pieces(value: Value) -> list[str]:
    return value.text.split("|")


class CBuilder(Builder):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # Each line, with the variable that it only serves to define.
        self.lines: list[tuple[str, str]] = []
        self.depth = 1

    def function(self, name: str, kernel: Kernel) -> str:
        kinds = {"arena": POINTER} | argument_kinds(kernel)
        self.lines = [("", " ".join(["   ", *(f"(void){each};" for each in kinds)]))]
        arena, *values = (Value(self, each, kind) for each, kind in kinds.items())
        kernel.build(self, arena, **{value.text: value for value in values})
        read: set[str] = set()
        body = []
        for defined, line in reversed(self.lines):
            if not defined or defined in read:
                read.update(_NAME.findall(line))
                body.append(line)
        parameters = ", ".join(f"{_SCALARS[kind]} {each}" for each, kind in kinds.items())
        return "\n".join([f"KERNEL void {name}({parameters}) {{", *reversed(body), "}"])

    def _write(self, line: str, defines: str = "") -> None:
        self.lines.append((defines, "    " * self.depth + line))

    def _piece_lanes(self, kind: np.dtype, lanes: int) -> int:
        return min(lanes, self.target.lanes(kind)) if self.target.vector_bytes > 4 else 1

    def _type(self, kind: np.dtype, lanes: int) -> str:
        each = self._piece_lanes(kind, lanes)
        half = "half_" * (each < self.target.lanes(kind))
        return _SCALARS[kind] if each == 1 else half + _VECTORS[kind]

    def _define(self, expressions: Sequence[str], kind: np.dtype, lanes: int) -> Value:
        names = [f"v{len(self.lines) + n}" for n in range(len(expressions))]
        for name, expression in zip(names, expressions, strict=True):
            self._write(f"{self._type(kind, lanes)} {name} = {expression};", name)
        return Value(self, "|".join(names), kind, lanes)

    def constant(self, number: float, kind: np.dtype, lanes: int = 1) -> Value:
        text = literal(number, kind)
        scalar = Value(self, f"({text})" if text[0] == "-" else text, kind)
        return scalar if lanes == 1 else self.splat(scalar, lanes)

    def operation(self, name: str, *operands: Value) -> Value:
        a, b = operands[0], operands[-1]
        if name == "add" and b.text == "0" and a.kind == POINTER:
            return a
        if name == "fma" and (a.kind == I16 or not self.target.fuses):
            return a * operands[1] + b
        scalar = self._piece_lanes(a.kind, a.lanes) == 1
        if name == "log" and not scalar:
            each = ", ".join(f"logf({a.text}[{lane}])" for lane in range(a.lanes))
            return self._define([f"{{{each}}}"], a.kind, a.lanes)
        table = _ON_SCALARS if scalar else _ON_VECTORS
        pattern = table.get(f"{name} {a.kind.name}") or table[name]
        by_piece = zip(*map(_pieces, operands), strict=True)
        return self._define([pattern.format(*each) for each in by_piece], a.kind, a.lanes)

    def dot(self, total: Value, inputs: Value, weights: Value, kind: np.dtype) -> Value:
        assert kind == I16, "no target of C has 8-bit dot products"
        return self.operation("dot", total, inputs, weights)

    def load(self, pointer: Value, kind: np.dtype, lanes: int = 1) -> Value:
        each, names = self._piece_lanes(kind, lanes), []
        declared = _STORED[kind] if each == 1 else self._type(kind, lanes)
        for lane in range(0, lanes, each):
            names.append(name := f"v{len(self.lines)}")
            self._write(f"LOAD({declared}, {name}, {_at(pointer, lane * kind.itemsize)});", name)
        return Value(self, "|".join(names), kind, lanes)

    def store(self, value: Value, pointer: Value) -> None:
        each = self._piece_lanes(value.kind, value.lanes)
        declared = _STORED[value.kind] if each == 1 else self._type(value.kind, value.lanes)
        for number, piece in enumerate(_pieces(value)):
            place = _at(pointer, number * each * value.kind.itemsize)
            self._write(f"STORE({declared}, {piece}, {place});")

    def prefetch(self, pointer: Value) -> None:
        if self.target.vector_bytes > 4:
            self._write(f"__builtin_prefetch({pointer.text});")

    def convert(self, value: Value, kind: np.dtype) -> Value:
        if kind == value.kind:
            return value
        if self._piece_lanes(kind, value.lanes) == 1:
            pattern = f"({_STORED[kind]}){{}}"
        elif kind == F32:
            # Through 32 bits, since gcc would otherwise go lane by lane.
            pattern = "__builtin_convertvector(__builtin_convertvector({}, ints), floats)"
        else:
            pattern = f"__builtin_convertvector({{}}, {self._type(kind, value.lanes)})"
        return self._define([pattern.format(each) for each in _pieces(value)], kind, value.lanes)

    def reinterpret(self, value: Value, kind: np.dtype) -> Value:
        if kind == value.kind:
            return value
        if self._piece_lanes(kind, value.lanes) > 1:
            return self._define([f"({_VECTORS[kind]}){value.text}"], kind, value.lanes)
        source = self._define([value.text], value.kind, 1)
        return self.load(Value(self, f"&{source.text}", POINTER), kind)

    def pick(self, value: Value, lanes: Sequence[int]) -> Value:
        pieces, each = _pieces(value), self._piece_lanes(value.kind, value.lanes)
        if self._piece_lanes(value.kind, len(lanes)) == 1:
            picked = [pieces[n] if each == 1 else f"{pieces[n // each]}[{n % each}]" for n in lanes]
            return Value(self, "|".join(picked), value.kind, len(lanes))
        name = self._type(value.kind, len(lanes))
        if value.lanes == 1:
            element = "uint32_t" if value.kind == I32 else _STORED[value.kind]
            expression = f"SPLAT({name}, ({element}){value.text})"
        elif list(lanes) == list(range(value.lanes)):
            return value
        elif len(pieces) == 2:
            order = "shorts" if value.kind == I16 else "ints"
            expression = f"SHUFFLE({order}, {', '.join([*pieces, *map(str, lanes)])})"
        else:
            expression = f"{{{', '.join(f'{pieces[n // each]}[{n % each}]' for n in lanes)}}}"
        return self._define([expression], value.kind, len(lanes))

    def slide(self, first: Value, second: Value, start: int) -> Value:
        both = Value(self, f"{first.text}|{second.text}", first.kind, 2 * first.lanes)
        return self.pick(both, range(start, start + first.lanes))

    def loop(
        self,
        start: Value | int,
        stop: Value,
        step: Value | int,
        body: Callable[..., Values | None],
        carried: Values = (),
    ) -> Values:
        start, step = (
            v if isinstance(v, Value) else self.constant(v, INDEX) for v in (start, step)
        )
        variables = self._variables(carried)
        at = Value(self, f"at{len(self.lines)}", start.kind)
        begins = f"{_SCALARS[at.kind]} {at.text} = {start.text}"
        opening = f"for ({begins}; {at.text} < {stop.text}; {at.text} += {step.text})"
        return self._block(opening, lambda: body(at, *variables), variables)

    def when(
        self, nonzero: Value, then: Callable[[], Values | None], otherwise: Values = ()
    ) -> Values:
        return self._block(f"if ({nonzero.text})", then, self._variables(otherwise))

    def _variables(self, values: Values) -> Values:
        variables = [self._define(_pieces(each), each.kind, each.lanes) for each in values]
        if names := [name for each in variables for name in _pieces(each)]:
            # Some are only ever set.
            self._write(" ".join(f"(void){name};" for name in names))
        return variables

    def _block(self, opening: str, body: Callable[[], Values | None], variables: Values) -> Values:
        self._write(f"{opening} {{")
        self.depth += 1
        for variable, result in zip(variables, body() or (), strict=True):
            for name, piece in zip(_pieces(variable), _pieces(result), strict=True):
                self._write(f"{name} = {piece};")
        self.depth -= 1
        self._write("}")
        return variables


def _at(pointer: Value, offset: int) -> str:
    return f"{pointer.text} + {offset}" if offset else pointer.text
