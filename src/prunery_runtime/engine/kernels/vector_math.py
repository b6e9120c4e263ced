"""The element-wise functions as vector code, accurate to about 1e-7."""

import math
from collections.abc import Callable

from prunery_runtime.engine.kernels.builder import F32, I32, Value

# Abramowitz and Stegun, formula 7.1.26, highest power first.
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_ERF_SCALE = 0.3275911
_EXP_TERMS = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
# Adding this pushes a float's fraction out of its mantissa, and so rounds it.
ROUNDER = 1.5 * 2**23
_LN2_HIGH = 355 / 512
_GELU_SCALE = math.sqrt(8 / math.pi)


def _like(x: Value, number: float) -> Value:
    return x.builder.constant(number, F32, x.lanes)


def _polynomial(x: Value, terms: tuple[float, ...]) -> Value:
    value = _like(x, terms[0])
    for term in terms[1:]:
        value = value.times_plus(x, term)
    return value


def exp(x: Value) -> Value:
    """2^n e^r, with n whole and r small. The input is held where the result is a normal float."""
    x = x.at_least(-87).at_most(88)
    rounded = x.times_plus(1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    rest = n.times_plus(_LN2_HIGH - math.log(2), n.times_plus(-_LN2_HIGH, x))
    power = (x.builder.reinterpret(rounded, I32) + 127) << 23
    return _polynomial(rest, _EXP_TERMS) * x.builder.reinterpret(power, F32)


def _times_sigmoid(factor: Value, x: Value) -> Value:
    return factor / (exp(x * -1) + 1)


def _hard_sigmoid(x: Value) -> Value:
    return x.times_plus(1 / 6, 0.5).at_least(0).at_most(1)


def _gelu(x: Value, _: Value) -> Value:
    size = x.builder.apply("abs", x)
    t = _like(x, 1) / size.times_plus(_ERF_SCALE / math.sqrt(2), 1)
    tail = _polynomial(t, _ERF_TERMS) * exp(x * x * -0.5)
    return (size * -0.5).times_plus(tail, x.at_least(0))


def _mish(x: Value, _: Value) -> Value:
    power = exp(x.at_most(20))
    grown = power * (power + 2)
    return x * (grown / (grown + 2))


# The second argument is a binary operation's other operand, or an activation's parameter.
FUNCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "copy": lambda x, _: x,
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "max": Value.at_least,
    "leaky_relu": lambda x, slope: x.at_most(0).times_plus(slope, x.at_least(0)),
    "elu": lambda x, alpha: (exp(x.at_most(0)) - 1).times_plus(alpha, x.at_least(0)),
    "sigmoid": lambda x, _: _times_sigmoid(_like(x, 1), x),
    "silu": lambda x, _: _times_sigmoid(x, x),
    "tanh": lambda x, _: _times_sigmoid(_like(x, 2), x + x) - 1,
    "hardsigmoid": lambda x, _: _hard_sigmoid(x),
    "hardswish": lambda x, _: x * _hard_sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": lambda x, _: _times_sigmoid(
        x, x * (x * x).times_plus(0.044715 * _GELU_SCALE, _GELU_SCALE)
    ),
    "mish": _mish,
    "exp": lambda x, _: exp(x),
    "reciprocal": lambda x, _: _like(x, 1) / x,
    "abs": lambda x, _: x.builder.apply("abs", x),
    "sqrt": lambda x, _: x.builder.apply("sqrt", x),
    "log": lambda x, _: x.builder.apply("log", x),
}
