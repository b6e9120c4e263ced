"""Kernels as LLVM's text, already in SSA form, so that no optimisation pass runs at start-up."""

import functools
import struct
from collections.abc import Callable, Sequence

import numpy as np

from prunery_runtime.engine.kernels.builder import (
    F32,
    I8,
    I16,
    I32,
    INDEX,
    POINTER,
    Builder,
    Value,
    Values,
)
from prunery_runtime.engine.target import Target

_INTRINSICS = {"fma": "fmuladd", "abs": "fabs", "sqrt": "sqrt", "log": "log"}
_X86_PRODUCTS = {
    16: ("+avx2", "x86.avx2.pmul.hr.sw"),
    32: ("+avx512bw", "x86.avx512.pmul.hr.sw.512"),
}
_X86_PAIRS = {
    4: ("+sse2", "x86.sse2.pmadd.wd"),
    8: ("+avx2", "x86.avx2.pmadd.wd"),
    16: ("+avx512bw", "x86.avx512.pmaddw.d.512"),
}


@functools.cache
def _type(kind: np.dtype, lanes: int = 1) -> str:
    scalar = {F32: "float", POINTER: "ptr"}.get(kind, f"i{8 * kind.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def typed(*values: Value) -> str:
    return ", ".join([f"{_type(value.kind, value.lanes)} {value.text}" for value in values])


class LlvmBuilder(Builder):
    """Writes one module, a function at a time."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}

    def define(self, name: str, kinds: Sequence[np.dtype], body: Callable[..., object]) -> None:
        parameters = [Value(self, f"%a{n}", kind) for n, kind in enumerate(kinds)]
        self.lines.append(f"define void @{name}({typed(*parameters)}) nounwind {{")
        self.begin_block(self.new_label())
        body(*parameters)
        self.lines += ["ret void", "}"]

    def text(self) -> str:
        return "\n".join([*self.declarations.values(), *self.lines])

    def emit(self, instruction: str, kind: np.dtype, lanes: int = 1) -> Value:
        value = Value(self, f"%v{len(self.lines)}", kind, lanes)
        self.lines.append(f"{value.text} = {instruction}")
        return value

    def call(self, name: str, *arguments: Value) -> None:
        self.lines.append(self._invoke("void", name, arguments))

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """One whose result has the type of its first argument."""
        kind, lanes = arguments[0].kind, arguments[0].lanes
        return self.emit(self._invoke(_type(kind, lanes), f"llvm.{name}", arguments), kind, lanes)

    def _invoke(self, result: str, name: str, arguments: Values) -> str:
        if name not in self.declarations:
            types = ", ".join(_type(each.kind, each.lanes) for each in arguments)
            self.declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({typed(*arguments)})"

    def new_label(self) -> str:
        self.lines.append("")
        return f"b{len(self.lines)}"

    def begin_block(self, label: str) -> None:
        self.block = label
        self.lines.append(f"{label}:")

    def branch(self, test: str, a: Value, b: Value, yes: str, no: str) -> None:
        condition = self.emit(f"icmp {test} {typed(a)}, {b.text}", I32)
        self.lines.append(f"br i1 {condition.text}, label %{yes}, label %{no}")

    def constant(self, number: float, kind: np.dtype, lanes: int = 1) -> Value:
        text = f"0x{struct.pack('>d', F32.type(number)).hex()}" if kind == F32 else str(int(number))
        return Value(self, text if lanes == 1 else f"splat ({_type(kind)} {text})", kind, lanes)

    def operation(self, name: str, *operands: Value) -> Value:
        a, b = operands[0], operands[-1]
        if a.kind == POINTER and name == "add":
            return a if b.text == "0" else self.emit(f"getelementptr i8, {typed(a, b)}", POINTER)
        if a.kind == I16 and name == "add":
            return self.intrinsic(f"sadd.sat.v{a.lanes}i16", a, b)
        if a.kind == I16 and name == "mul":
            return self._rounded_product(a, b)
        if name == "high_bytes":
            halves = typed(self._split(a, I16) >> 8)
            return self.emit(f"bitcast {halves} to {_type(I32, a.lanes)}", I32, a.lanes)
        if name == "mullo":
            return self.emit(f"mul {typed(a)}, {b.text}", a.kind, a.lanes)
        if name == "fma" and (a.kind == I16 or not self.target.fuses):
            return a * operands[1] + b
        if name in _INTRINSICS:
            suffix = "f32" if a.lanes == 1 else f"v{a.lanes}f32"
            return self.intrinsic(f"{_INTRINSICS[name]}.{suffix}", *operands)
        if name in ("max", "min"):
            # In this order of operands it is one instruction on x86, and keeps a NaN in `a`.
            test = ("fcmp o" if a.kind == F32 else "icmp s") + ("gt" if name == "max" else "lt")
            beyond = self.emit(f"{test} {typed(b)}, {a.text}", I32).text
            flags = "i1" if a.lanes == 1 else f"<{a.lanes} x i1>"
            return self.emit(f"select {flags} {beyond}, {typed(b, a)}", a.kind, a.lanes)
        return self.emit(f"{'f' * (a.kind == F32)}{name} {typed(a)}, {b.text}", a.kind, a.lanes)

    def _rounded_product(self, a: Value, b: Value) -> Value:
        """(a * b + 2^14) >> 15. LLVM does not find the instruction from the arithmetic."""
        if not self.target.is_x86 and a.lanes == 8:
            return self.intrinsic("aarch64.neon.sqrdmulh.v8i16", a, b)
        if a.lanes in _X86_PRODUCTS and self.target.has(_X86_PRODUCTS[a.lanes][0]):
            return self.intrinsic(_X86_PRODUCTS[a.lanes][1], a, b)
        product = self.convert(a, I32) * self.convert(b, I32) + (1 << 14)
        return self.convert(product >> 15, I16)

    def dot(self, total: Value, inputs: Value, weights: Value, kind: np.dtype) -> Value:
        """A pickled program may ask for bytes that only the processor it came from multiplies."""
        lanes, bits = total.lanes, 32 * total.lanes
        if self.target.byte_dot == "unsigned" and kind != I8:
            name = "vpdpwssd" if kind == I16 else "vpdpbusd"
            return self.intrinsic(f"x86.avx512.{name}.{bits}", total, inputs, weights)
        if self.target.byte_dot == "signed" and kind == I8:
            parts = (self._split(each, I8) for each in (inputs, weights))
            return self.intrinsic("aarch64.neon.sdot.v4i32.v16i8", total, *parts)
        if kind == I16 and self.target.has(_X86_PAIRS[lanes][0]):
            parts = (self._split(each, I16) for each in (inputs, weights))
            call = self._invoke(_type(I32, lanes), f"llvm.{_X86_PAIRS[lanes][1]}", list(parts))
            return total + self.emit(call, I32, lanes)
        operands = (inputs, kind), (weights, I16 if kind == I16 else I8)
        for shift in range(0, 32, 8 * kind.itemsize):
            # Through the narrow type, so that Arm gets its widening multiply-add.
            x, w = (self.convert(self.convert(v >> shift, own), I32) for v, own in operands)
            total += x * w
        return total

    def _split(self, words: Value, kind: np.dtype) -> Value:
        lanes = words.lanes * I32.itemsize // kind.itemsize
        return self.emit(f"bitcast {typed(words)} to {_type(kind, lanes)}", kind, lanes)

    def load(self, pointer: Value, kind: np.dtype, lanes: int = 1) -> Value:
        return self.emit(f"load {_type(kind, lanes)}, {typed(pointer)}, align 2", kind, lanes)

    def store(self, value: Value, pointer: Value) -> None:
        self.lines.append(f"store {typed(value, pointer)}, align 2")

    def prefetch(self, pointer: Value) -> None:
        self.call("llvm.prefetch.p0", pointer, *(self.constant(n, I32) for n in (0, 3, 1)))

    def convert(self, value: Value, kind: np.dtype) -> Value:
        widens = "zext" if value.kind.kind == "u" else "sext"
        how = widens if kind.itemsize > value.kind.itemsize else "trunc"
        return self._cast("sitofp" if kind == F32 else how, value, kind)

    def reinterpret(self, value: Value, kind: np.dtype) -> Value:
        return self._cast("bitcast", value, kind)

    def _cast(self, how: str, value: Value, kind: np.dtype) -> Value:
        if kind == value.kind:
            return value
        return self.emit(f"{how} {typed(value)} to {_type(kind, value.lanes)}", kind, value.lanes)

    def pick(self, value: Value, lanes: Sequence[int]) -> Value:
        if len(lanes) == 1:
            return self.emit(f"extractelement {typed(value)}, i32 {lanes[0]}", value.kind)
        if value.lanes == 1:
            empty = f"{_type(value.kind, len(lanes))} poison"
            value = self.emit(
                f"insertelement {empty}, {typed(value)}, i32 0", value.kind, len(lanes)
            )
        return self._shuffled(value, value, lanes)

    def slide(self, first: Value, second: Value, start: int) -> Value:
        return self._shuffled(first, second, range(start, start + first.lanes))

    def _shuffled(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        order = f"{_type(I32, len(lanes))} <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.emit(f"shufflevector {typed(first, second)}, {order}", first.kind, len(lanes))

    def loop(
        self,
        start: Value | int,
        stop: Value,
        step: Value | int,
        body: Callable[..., Values | None],
        carried: Values = (),
    ) -> Values:
        start = start if isinstance(start, Value) else self.constant(start, INDEX)
        before, inside, after = self.block, self.new_label(), self.new_label()
        self.branch("ult", start, stop, inside, after)
        self.begin_block(inside)
        # The phis are written once the body has given their other values.
        at, firsts = len(self.lines), [start, *carried]
        phis = [self.emit("", each.kind, each.lanes) for each in firsts]
        results = body(*phis) or ()
        following = phis[0] + step
        for n, pair in enumerate(zip(firsts, [following, *results], strict=True)):
            self.lines[at + n] += self._phi(before, *pair)
        self.branch("ult", following, stop, inside, after)
        return self._join(after, before, carried, results)

    def when(
        self, nonzero: Value, then: Callable[[], Values | None], otherwise: Values = ()
    ) -> Values:
        before, inside, after = self.block, self.new_label(), self.new_label()
        self.branch("ne", nonzero, self.constant(0, nonzero.kind), inside, after)
        self.begin_block(inside)
        results = then() or ()
        self.lines.append(f"br label %{after}")
        return self._join(after, before, otherwise, results)

    def _phi(self, before: str, old: Value, new: Value) -> str:
        routes = f"[{old.text}, %{before}], [{new.text}, %{self.block}]"
        return f"phi {_type(old.kind, old.lanes)} {routes}"

    def _join(self, label: str, before: str, olds: Values, news: Values) -> Values:
        phis = [self._phi(before, old, new) for old, new in zip(olds, news, strict=True)]
        self.begin_block(label)
        return [self.emit(phi, old.kind, old.lanes) for phi, old in zip(phis, olds, strict=True)]
