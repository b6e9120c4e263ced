"""The small language that kernels are written in. A subclass writes it out as code."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import numpy as np

from prunery_runtime.engine.target import Target

F32, I16, U16, I32, INDEX, POINTER = map(np.dtype, ("f4", "i2", "u2", "i4", "i8", "u8"))
I8, U8 = map(np.dtype, ("i1", "u1"))


def _operator(name: str) -> Callable[["Value", "Value | float"], "Value"]:
    return lambda value, other: value.builder.apply(name, value, other)


@dataclass(slots=True)
class Value:
    """A scalar, a vector or a pointer. Adding to a pointer moves it by bytes.

    An I16 is a fraction of 2^15: its sums saturate, and its products are rounded to the nearest.
    """

    builder: "Builder"
    text: str
    kind: np.dtype
    lanes: int = 1

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __truediv__, __and__, __lshift__ = _operator("div"), _operator("and"), _operator("shl")
    # A NaN in the value stays a NaN.
    at_least, at_most = _operator("max"), _operator("min")
    # For I16: the product of whole numbers, which must fit. For I32: a shift that keeps the sign.
    times_whole, __rshift__, __or__ = _operator("mullo"), _operator("ashr"), _operator("or")

    def times_plus(self, factor: "Value | float", addend: "Value | float") -> "Value":
        return self.builder.apply("fma", self, factor, addend)

    def __getitem__(self, field: tuple[np.dtype, str]) -> "Value":
        """`pointer[layout, name]` reads a field of a table. Offsets come ready to add."""
        layout, name = field
        value = self.builder.load(self + offset_of(layout, name), layout[name])
        return self.builder.convert(value, INDEX) if value.kind in (I32, U16) else value


Values = Sequence[Value]
# The kinds of a kernel's arguments. A call gives a table as its offset in the program's tables.
Table = Annotated[Value, POINTER]
Count = Annotated[Value, INDEX]
Number = Annotated[Value, F32]


class Kernel(Protocol):
    """`build(f, arena, *, arguments)` describes it. Kernels that are equal share their code."""

    @property
    def build(self) -> Callable[..., None]: ...

    @property
    def row(self) -> Any:
        """The layout of the record that it reads for each output plane."""

    def __hash__(self) -> int: ...


@functools.cache
def argument_kinds(kernel: Kernel) -> dict[str, np.dtype]:
    hints = kernel.build.__annotations__
    return {n: hint.__metadata__[0] for n, hint in hints.items() if hasattr(hint, "__metadata__")}


def offset_of(layout: Any, name: str) -> int:
    return layout.fields[name][1]


class Builder(ABC):
    def __init__(self, target: Target) -> None:
        self.target = target

    def apply(self, name: str, first: Value, *others: Value | float) -> Value:
        """A Python number takes the type of `first`."""
        kind = INDEX if first.kind == POINTER else first.kind
        rest = [o if isinstance(o, Value) else self.constant(o, kind, first.lanes) for o in others]
        return self.operation(name, first, *rest)

    @abstractmethod
    def constant(self, number: float, kind: np.dtype, lanes: int = 1) -> Value: ...

    @abstractmethod
    def operation(self, name: str, *operands: Value) -> Value:
        """One of `Value`'s operators, or abs, sqrt or log, lane by lane. `high_bytes` makes each
        half of an I32 the signed number in its upper byte."""

    @abstractmethod
    def dot(self, total: Value, inputs: Value, weights: Value, kind: np.dtype) -> Value:
        """Each I32 lane of `inputs` is filled with integers of this `kind`, and of `weights` with
        as many signed ones. Their products are added to `total`."""

    @abstractmethod
    def load(self, pointer: Value, kind: np.dtype, lanes: int = 1) -> Value: ...

    @abstractmethod
    def store(self, value: Value, pointer: Value) -> None: ...

    @abstractmethod
    def prefetch(self, pointer: Value) -> None:
        """A hint, which never faults."""

    @abstractmethod
    def convert(self, value: Value, kind: np.dtype) -> Value: ...

    @abstractmethod
    def reinterpret(self, value: Value, kind: np.dtype) -> Value:
        """The same bits, as another kind of the same size."""

    @abstractmethod
    def pick(self, value: Value, lanes: Sequence[int]) -> Value:
        """These lanes of a vector, or copies of a scalar."""

    @abstractmethod
    def slide(self, first: Value, second: Value, start: int) -> Value:
        """One vector of the two side by side, from lane `start` on."""

    @abstractmethod
    def loop(
        self,
        start: Value | int,
        stop: Value,
        step: Value | int,
        body: Callable[..., Values | None],
        carried: Values = (),
    ) -> Values:
        """`body(position, *carried)` returns the next `carried`. Positions may be pointers."""

    @abstractmethod
    def when(
        self, nonzero: Value, then: Callable[[], Values | None], otherwise: Values = ()
    ) -> Values: ...

    def splat(self, scalar: Value, lanes: int) -> Value:
        return scalar if lanes == 1 else self.pick(scalar, [0] * lanes)

    def masked(self, value: Value, mask: Value) -> Value:
        """An AND, unlike a product, also clears the NaNs that borders may have picked up."""
        bits = np.dtype(f"i{value.kind.itemsize}")
        kept = self.reinterpret(value, bits) & self.load(mask, bits, value.lanes)
        return self.reinterpret(kept, value.kind)
