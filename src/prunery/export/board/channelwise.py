"""The steps that have no weights."""

import numpy as np

from prunery.export.board.activations import exponents_after, widening
from prunery.export.board.steps import Kind, Step, Tensor
from prunery.export.board.views import View, Wish, exponents_to_hold, records
from prunery_runtime.graph.record import Shape
from prunery_runtime.images.preprocess import Preprocess

# A sum is (a * of_a + b * of_b >> shift) + bias, and a product a * (b * of_b + bias) >> shift.
_TERMS = np.dtype(
    [
        *[("a", "<u2"), ("b", "<u2"), ("of_a", "<i2"), ("of_b", "<i2"), ("bias", "<i2")],
        *[("shift", "u1"), ("widen", "u1")],
    ]
)
_LEVELS = np.dtype([("gain", "<i4"), ("offset", "<i4")])
_LEVEL_BITS, _FACTOR_BITS, _MEAN_BITS, _LONGEST_SHIFT = 12, 14, 8, 30


def picture(preprocess: Preprocess, shape: Shape) -> Step:
    ends = np.reshape([0, 1], (2, 1, 1, 1)) * np.ones((shape[0], 1, 1))
    black, white = preprocess.standardise(ends).reshape(2, -1)
    exponent = 1 + int(exponents_to_hold(np.append(black, white)).max())
    unit = 2.0 ** (15 + _LEVEL_BITS - exponent)
    gain, offset = (white - black) / 255 * unit, black * unit + 2 ** (_LEVEL_BITS - 1)
    table = records(_LEVELS, gain=np.rint(gain), offset=np.rint(offset))
    return Step(Kind.INPUT, "input", (), Tensor(shape, np.full(shape[0], exponent)), table)


def added(a: View, b: View | None, shape: Shape, wish: Wish) -> Step:
    """Only `b` may be a single pixel that serves all."""
    a, b = a.chosen(wish.order), (b or a.scaled(0.0)).chosen(wish.order)
    bias = a.shift + b.shift
    gains = np.array([np.ldexp(v.scale * v.live, v.stored_exponents) for v in (a, b)])
    largest = exponents_to_hold(np.abs(gains).max(0))
    before = wish.exponents_for(largest - _FACTOR_BITS, exponents_to_hold(bias))
    shift = np.minimum(_FACTOR_BITS + before - largest, _LONGEST_SHIFT)
    of_a, of_b = np.rint(np.ldexp(gains, shift - before))
    terms = {"of_a": of_a, "of_b": of_b, "bias": np.rint(np.ldexp(bias, 15 - before))}
    return _of_two(Kind.SUM, a, b, shape, wish, before, shift=shift, **terms)


def suits_a_gate(view: View) -> bool:
    """Each channel is as it is stored, or a constant."""
    return bool((view.scale[view.live] == 1).all()) and not view.shift[view.live].any()


def multiplied(a: View, gate: View, shape: Shape, wish: Wish) -> Step:
    """`a` only chooses, among live channels, and `gate` suits."""
    a, gate = a.chosen(wish.order), gate.chosen(wish.order)
    of_gate = np.where(gate.live, gate.stored_exponents, exponents_to_hold(gate.shift))
    whole = a.stored_exponents + of_gate - 15
    before = wish.exponents_for(whole)
    shows = before - whole <= _LONGEST_SHIFT
    terms = {"of_b": gate.live * shows, "bias": np.rint(np.ldexp(gate.shift, 15 - of_gate)) * shows}
    shift = np.minimum(before - whole, _LONGEST_SHIFT)
    return _of_two(Kind.PRODUCT, a, gate, shape, wish, before, shift=shift, **terms)


def _of_two(
    kind: Kind, a: View, b: View, shape: Shape, wish: Wish, before: np.ndarray, **terms: np.ndarray
) -> Step:
    places = {"a": a.index * a.live, "b": b.index * b.live}
    table = records(_TERMS, **places, **terms, widen=widening(wish.activation, before))
    out = Tensor(shape, exponents_after(wish.activation, before))
    step = Step(kind, wish.name, (a.tensor, b.tensor), out, table, activation=wish.activation)
    own = np.arange(shape[0])
    moved = [view.tensor for view in (a, b) if not np.array_equal(view.index, own)]
    step.may_overwrite = tuple(t for t in step.inputs if t.shape == shape and t not in moved)
    return step


def averaged(source: Tensor, wish: Wish) -> Step:
    """The wish's order must be the tensor's. Until the last row, the output holds 32-bit sums."""
    exponents = wish.exponents_for(source.exponents - _MEAN_BITS + 1)
    shifts = np.minimum(_MEAN_BITS + exponents - source.exponents, _LONGEST_SHIFT)
    out = Tensor((source.shape[0], 1, 1), exponents, row_words=2)
    return Step(Kind.MEAN, wish.name, (source,), out, shifts.astype(np.uint8).tobytes())


def constant(name: str, shape: Shape) -> Step:
    """A plane of no particular values, for a view that reads none of them."""
    out = Tensor((1, *shape[1:]), np.zeros(1, int))
    return Step(Kind.SUM, name, (), out, np.zeros(1, _TERMS).tobytes())
