"""The end of a sum: a clip, or an activation that is computed while it is in registers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prunery_runtime.engine.kernels.builder import I16, Value
from prunery_runtime.engine.kernels.vector_math import FUNCTIONS

# These are x times a gate, which is 0 below minus this and 1 above it, to int16's precision.
GATES = {"hardswish": 3, "silu": 10}
# A minimax fit to the eighth root of sigmoid(5u - 5) for u from -1 to 1, in fractions of 2^15.
# SiLU comes out within 2e-4.
_SIGMOID_ROOT = (-1060, -1368, 819, 3335, 10787, 17529)
_HALF, _QUARTER = 1 << 14, 1 << 13


@dataclass(frozen=True)
class Activation:
    """Without a `function`, a clip. In int16 the result keeps the scale of the sum."""

    number: np.dtype
    function: str | None
    clips_above: bool

    @property
    def fields(self) -> tuple[str, ...]:
        """The numbers that it needs for each output plane."""
        if self.function:
            return ("reach", "whole", "fraction") if self.number == I16 else ()
        return ("low", "high")[: 1 + self.clips_above]

    def apply(self, field: Callable[[str], Value]) -> Callable[[Value], Value]:
        """`field` gives a vector of each of `fields`."""
        given = [field(name) for name in self.fields]
        if self.function and self.number == I16:
            gated = _hardswish if self.function == "hardswish" else _silu
            reach, whole, fraction = given
            least = reach.times_whole(-1)
            return lambda x: gated(x, x.at_most(reach).at_least(least), whole, fraction)
        if function := self.function:
            return lambda x: FUNCTIONS[function](x, x)
        if self.clips_above:
            return lambda x: x.at_least(given[0]).at_most(given[1])
        return lambda x: x.at_least(given[0])


def gate_fields(function: str, scales: np.ndarray) -> dict[str, np.ndarray]:
    """A stored value, held within `reach` and times `whole` and `fraction`, runs from minus a half
    to a half as the gate opens."""
    exact = GATES[function] / scales.astype(float)
    reach = np.floor(exact).clip(1, 32767)
    slope = _HALF / np.where(exact > 32767, exact, reach)
    whole = np.minimum(np.floor(slope) + 1, 32767 // reach)
    fraction = np.rint(32768 * slope / whole).clip(max=32767)
    return {"reach": reach, "whole": whole, "fraction": fraction}


def _hardswish(x: Value, held: Value, whole: Value, fraction: Value) -> Value:
    return x * (held.times_whole(whole) * fraction + _HALF)


def _silu(x: Value, held: Value, whole: Value, fraction: Value) -> Value:
    """max(x, 0) - |x| sigmoid(-|x|), in which the sigmoid is small where |x| is large."""
    below = held.at_most(held.times_whole(-1))
    u = below.times_whole(whole) * fraction + _QUARTER
    for _ in range(2):
        u += u
    sigmoid = u * _SIGMOID_ROOT[0] + _SIGMOID_ROOT[1]
    for term in _SIGMOID_ROOT[2:]:
        sigmoid = sigmoid * u + term
    for _ in range(3):
        sigmoid *= sigmoid
    return x.at_least(0) + below * sigmoid
