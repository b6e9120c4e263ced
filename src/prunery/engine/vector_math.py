"""The element-wise functions as vector code, accurate to about 1e-7."""

import math
from typing import Any

from llvmlite import ir

from prunery.engine.codegen import Function

# Abramowitz and Stegun, formula 7.1.26, highest power first.
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_ERF_SCALE = 0.3275911
_EXP_TERMS = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
# Adding this pushes a float's fraction out of its mantissa, and so rounds it.
_ROUNDER = 1.5 * 2**23
_LN2_HIGH = 355 / 512


def apply(f: Function, kind: str, x: Any, other: Any) -> Any:
    """`other` is a binary operation's second operand, or an activation's parameter."""
    b, k = f.ir, f.splat
    match kind:
        case "add" | "sub" | "mul" | "div":
            return getattr(b, f"f{kind}")(x, other)
        case "max":
            return f.at_least(x, other)
        case "leaky_relu":
            return b.select(b.fcmp_ordered(">", x, k(0)), x, b.fmul(x, other))
        case "elu":
            below = b.fmul(b.fsub(_exp(f, x), k(1)), other)
            return b.select(b.fcmp_ordered(">", x, k(0)), x, below)
        case "sigmoid":
            return _times_sigmoid(f, k(1), x)
        case "silu":
            return _times_sigmoid(f, x, x)
        case "tanh":
            return b.fsub(_times_sigmoid(f, k(2), b.fadd(x, x)), k(1))
        case "hardsigmoid" | "hardswish":
            gate = f.at_most(f.at_least(f.fma(x, k(1 / 6), k(0.5)), k(0)), k(1))
            return gate if kind == "hardsigmoid" else b.fmul(x, gate)
        case "gelu":
            return _gelu(f, x)
        case "gelu_tanh":
            scale = math.sqrt(8 / math.pi)
            return _times_sigmoid(
                f, x, b.fmul(x, f.fma(b.fmul(x, x), k(0.044715 * scale), k(scale)))
            )
        case "mish":
            power = _exp(f, f.at_most(x, k(20)))
            grown = b.fmul(power, b.fadd(power, k(2)))
            return b.fmul(x, b.fdiv(grown, b.fadd(grown, k(2))))
        case "exp":
            return _exp(f, x)
        case "reciprocal":
            return b.fdiv(k(1), x)
    return f.intrinsic({"abs": "fabs", "sqrt": "sqrt", "log": "log"}[kind], x)


def _polynomial(f: Function, x: Any, terms: tuple[float, ...]) -> Any:
    value = f.splat(terms[0])
    for term in terms[1:]:
        value = f.fma(value, x, f.splat(term))
    return value


def _exp(f: Function, x: Any) -> Any:
    """2^n e^r, with n whole and r small. The input is held where the result is a normal float."""
    b, k = f.ir, f.splat
    x = f.at_most(f.at_least(x, k(-87)), k(88))
    rounded = f.fma(x, k(1 / math.log(2)), k(_ROUNDER))
    n = b.fsub(rounded, k(_ROUNDER))
    rest = f.fma(n, k(_LN2_HIGH - math.log(2)), f.fma(n, k(-_LN2_HIGH), x))
    bias, mantissa_bits = (ir.Constant(f.integers, [each] * f.lanes) for each in (127, 23))
    power = b.shl(b.add(b.bitcast(rounded, f.integers), bias), mantissa_bits)
    return b.fmul(_polynomial(f, rest, _EXP_TERMS), b.bitcast(power, f.vector))


def _times_sigmoid(f: Function, factor: Any, x: Any) -> Any:
    return f.ir.fdiv(factor, f.ir.fadd(_exp(f, f.ir.fneg(x)), f.splat(1)))


def _gelu(f: Function, x: Any) -> Any:
    b, k = f.ir, f.splat
    size = f.intrinsic("fabs", x)
    t = b.fdiv(k(1), f.fma(size, k(_ERF_SCALE / math.sqrt(2)), k(1)))
    tail = b.fmul(_polynomial(f, t, _ERF_TERMS), _exp(f, b.fmul(b.fmul(x, x), k(-0.5))))
    return f.fma(b.fmul(size, k(-0.5)), tail, f.at_least(x, k(0)))
