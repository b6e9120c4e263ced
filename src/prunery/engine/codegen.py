"""A thin layer over llvmlite's builder: loops, branches and vector arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from prunery.engine.target import Target

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
POINTER, VOID = ir.PointerType(), ir.VoidType()
# Every kernel is void(arena, arguments), with its arguments as 64-bit words.
KERNEL = ir.FunctionType(VOID, [POINTER, POINTER])
Values = Sequence[Any]


class Function:
    """Builds SSA form directly, so that no optimisation pass has to run at start-up.

    Addresses are in bytes.
    """

    def __init__(
        self, module: ir.Module, target: Target, name: str, kind: ir.FunctionType = KERNEL
    ) -> None:
        self.module, self.target, self.lanes = module, target, target.lanes
        self.function = ir.Function(module, kind, name)
        self.function.attributes.add("nounwind")
        self.ir = ir.IRBuilder(self.function.append_basic_block())
        self.vector, self.integers = (ir.VectorType(each, self.lanes) for each in (F32, I32))
        self.vector_bytes = 4 * self.lanes

    def arguments(self, *kinds: ir.Type) -> list[Any]:
        """A kernel's arena, and then its arguments."""
        arena, words = self.function.args
        return [arena, *(self.load(kind, words, 8 * n) for n, kind in enumerate(kinds))]

    def at(self, pointer: Any, *offsets: Any) -> Any:
        for offset in offsets:
            pointer = self.ir.gep(pointer, [_word(offset)], source_etype=I8)
        return pointer

    def load(self, kind: ir.Type, pointer: Any, *offsets: Any) -> Any:
        return self.ir.load(self.at(pointer, *offsets), typ=kind, align=4)

    def index(self, pointer: Any, *offsets: Any) -> Any:
        return self.ir.sext(self.load(I32, pointer, *offsets), I64)

    def store(self, value: Any, pointer: Any, *offsets: Any) -> None:
        self.ir.store(value, self.at(pointer, *offsets), align=4)

    def times(self, value: Any, factor: Any) -> Any:
        return self.ir.mul(value, _word(factor))

    def splat(self, scalar: Any) -> Any:
        if isinstance(scalar, int | float):
            return ir.Constant(self.vector, [float(scalar)] * self.lanes)
        one = self.ir.insert_element(ir.Constant(self.vector, ir.Undefined), scalar, I32(0))
        return self.ir.shuffle_vector(one, one, ir.Constant(self.integers, None))

    def masked(self, value: Any, mask: Any) -> Any:
        """An AND, unlike a product, also clears the NaNs that borders may have picked up."""
        bits = self.ir.and_(self.ir.bitcast(value, self.integers), mask)
        return self.ir.bitcast(bits, self.vector)

    def at_least(self, value: Any, bound: Any) -> Any:
        """One instruction on x86, and a NaN in `value` stays a NaN."""
        return self.ir.select(self.ir.fcmp_ordered(">", bound, value), bound, value)

    def at_most(self, value: Any, bound: Any) -> Any:
        return self.ir.select(self.ir.fcmp_ordered("<", bound, value), bound, value)

    def call(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.ir.call(callee, arguments)

    def prefetch(self, pointer: Any) -> None:
        """For reading, into every level of the data cache. It never faults."""
        self.call("llvm.prefetch.p0", VOID, pointer, I32(0), I32(3), I32(1))

    def intrinsic(self, name: str, *arguments: Any) -> Any:
        return self.call(f"llvm.{name}.v{self.lanes}f32", self.vector, *arguments)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.intrinsic("fmuladd", a, b, c)

    def loop(
        self,
        start: Any,
        stop: Any,
        step: Any,
        body: Callable[..., Values | None],
        carried: Values = (),
    ) -> Values:
        """`body(position, *carried)` returns the next `carried`. Positions may be pointers."""
        builder, start, stop = self.ir, _word(start), _word(stop)
        before, inside, after = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.cbranch(builder.icmp_unsigned("<", start, stop), inside, after)
        builder.position_at_end(inside)
        phis = [builder.phi(value.type) for value in (start, *carried)]
        results = body(*phis) or ()
        is_pointer = isinstance(start.type, ir.PointerType)
        following = self.at(phis[0], step) if is_pointer else builder.add(phis[0], _word(step))
        for phi, first, then in zip(phis, (start, *carried), (following, *results), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(then, builder.block)
        builder.cbranch(builder.icmp_unsigned("<", following, stop), inside, after)
        return self._join(after, (carried, before), (results, builder.block))

    def when(
        self, condition: Any, then: Callable[[], Values | None], otherwise: Values = ()
    ) -> Values:
        builder = self.ir
        before, inside, after = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.cbranch(condition, inside, after)
        builder.position_at_end(inside)
        results = then() or ()
        builder.branch(after)
        return self._join(after, (otherwise, before), (results, builder.block))

    def _join(self, block: ir.Block, *routes: tuple[Values, ir.Block]) -> Values:
        self.ir.position_at_end(block)
        phis = [self.ir.phi(value.type) for value in routes[0][0]]
        for values, source in routes:
            for phi, value in zip(phis, values, strict=True):
                phi.add_incoming(value, source)
        return phis


def _word(value: Any) -> Any:
    return I64(value) if isinstance(value, int) else value
