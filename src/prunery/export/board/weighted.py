"""The steps that have weights: convolutions and linear layers."""

from typing import NamedTuple, Self

import numpy as np

from prunery.export.board.activations import exponents_after, widening
from prunery.export.board.entries import linear_entries, pair_entries
from prunery.export.board.steps import (
    DEPTHWISE_TILE,
    TILE,
    Counts,
    Kind,
    Step,
    Tensor,
    Window,
    tiles,
)
from prunery.export.board.views import View, Wish, exponents_to_hold, records
from prunery_runtime.graph.record import Shape
from prunery_runtime.graph.tensors import STEP_FACTORS, RoundedTensor

# A sum is multiplied by STEP_FACTORS[b % 4] * 2^(b // 4 - 32), where b is its `scale`.
_FILTER = np.dtype([("bias", "<i2"), ("scale", "u1"), ("widen", "u1")])
_LARGEST_POWER = 26
_MOST_FINE_BITS = 5
# While a filter's whole-number weights add up to less than this, its sum cannot overflow.
_SAFE_WEIGHTS = 1 << 16
# A sum has 31 bits, of which 15 lie after the point, and its factor has 4 or more.
_SUM_BITS = 31 - 15 + 4


class Filters(NamedTuple):
    """A weight is its code times its filter's step: a factor, by number, times a power of two."""

    codes: np.ndarray
    factors: np.ndarray
    powers: np.ndarray
    bias: np.ndarray
    fine_bits: int

    @classmethod
    def of(cls, weight: RoundedTensor, bias: np.ndarray) -> Self:
        codes = np.zeros(weight.shape, np.int16)
        codes.ravel()[weight.positions] = weight.codes()
        fine_bits, spare = 0, weight.bits - 8
        if spare:
            heaviest = np.abs(codes).reshape(len(codes), -1).sum(1).max() / 2**spare
            safe = np.floor(np.log2(_SAFE_WEIGHTS / max(heaviest, 1)))
            fine_bits = int(np.clip(safe, 0, _MOST_FINE_BITS))
            codes = np.rint(codes / 2 ** (spare - fine_bits)).astype(np.int16)
        steps, factors = weight.step_sizes() * 2.0 ** (spare - fine_bits), weight.steps % 4
        powers = np.rint(np.log2(steps / np.array(STEP_FACTORS)[factors])).astype(int)
        return cls(codes, factors, powers, bias.astype(float), fine_bits)

    def chosen(self, order: np.ndarray) -> Self:
        codes, factors, powers, bias = (each[order] for each in self[:4])
        return self._replace(codes=codes, factors=factors, powers=powers, bias=bias)

    def safe_from_overflow(self, inputs: np.ndarray, outputs: np.ndarray) -> Self:
        """With coarser weights in a filter whose sum could pass 32 bits while its output is still
        in range. `inputs` and `outputs` are exponents."""
        weights = np.abs(self.codes).sum((1, 2, 3))
        largest = 1 + np.maximum(outputs, exponents_to_hold(self.bias))
        over = np.minimum(
            np.frexp(weights / _SAFE_WEIGHTS)[1], largest - self.powers - inputs - _SUM_BITS
        ).clip(min=0)
        if not over.any():
            return self
        codes = np.rint(np.ldexp(self.codes, -over[:, None, None, None])).astype(np.int16)
        return self._replace(codes=codes, powers=self.powers + over)

    def sum_of(self, inputs: np.ndarray) -> np.ndarray:
        """What each filter gives for one number in each input channel."""
        steps = np.ldexp(np.array(STEP_FACTORS, float)[self.factors], self.powers)
        return steps * (self.codes.sum((2, 3)) @ inputs)

    def ungrouped(self, groups: int) -> Self:
        outputs, inputs, *window = self.codes.shape
        codes = np.zeros((groups, outputs // groups, groups, inputs, *window), np.int16)
        each = np.arange(groups)
        codes[each, :, each] = self.codes.reshape(groups, -1, inputs, *window)
        return self._replace(codes=codes.reshape(outputs, -1, *window))


def suits_a_convolution(view: View, padded: bool) -> bool:
    """Without padding, the bias can take up a shift."""
    alike = len(np.unique(view.stored_exponents[view.live])) <= 1
    unshifted = not (padded and view.shift.any())
    return alike and unshifted and bool((view.scale == 1).all()) and not view.repeats


def convolution(filters: Filters, view: View, window: Window, shape: Shape, wish: Wish) -> Step:
    """The view must suit it."""
    filters = filters._replace(bias=filters.bias + filters.sum_of(view.shift)).chosen(wish.order)
    source, exponent = view.tensor, view.stored_exponents[view.live.argmax()]
    inputs = 2 * source.pairs * (source.height * source.shape[2] if view.flat else 1)
    codes = np.zeros((shape[0], inputs, *window.size), np.int16)
    codes[:, view.index[view.live]] = filters.codes[:, view.live]
    step, codes = _without_weights(filters._replace(codes=codes), source, exponent, shape, wish)
    lists, step.window = _in_parts(codes, filters.fine_bits), window
    pairs = lists.reshape(len(lists), -1, 2, *window.size)
    if window == Window() and (view.flat or source.is_pixel) and shape[1:] == (1, 1):
        return _with(step, *linear_entries(lists[:, :, 0, 0]))
    if window == Window() and shape[1:] == source.shape[1:]:
        return _with(step, Kind.POINTWISE, *pair_entries(pairs[:, None, :, :, 0, 0]))
    # By list, pair, channel, row, column and phase.
    by_column = _as_staged(pairs, window).transpose(0, 4, 1, 3, 5, 2)
    lines = by_column.reshape(*by_column.shape[:2], -1, 2)
    return _with(step, Kind.CONV, *pair_entries(lines, window.line_words(TILE)))


def depthwise(filters: Filters, source: Tensor, window: Window, shape: Shape, wish: Wish) -> Step:
    """The wish's order must be the tensor's."""
    filters = filters.chosen(wish.order)
    step, codes = _without_weights(filters, source, source.exponents, shape, wish)
    pairs = np.pad(codes[:, 0], ((0, len(codes) % 2), (0, 0), (0, 0))).reshape(-1, 2, *window.size)
    staged = _as_staged(_in_parts(pairs, filters.fine_bits), window).transpose(0, 2, 4, 3, 1)
    spare = depthwise_line_words(window, shape[2]) - staged.shape[3]
    words = np.pad(staged, ((0, 0), (0, 0), (0, 0), (0, spare), (0, 0)))
    step.window = window
    return _with(step, Kind.DEPTHWISE, *pair_entries(words.reshape(len(words), 1, -1, 2)))


def depthwise_line_words(window: Window, width: int) -> int:
    return window.line_words(DEPTHWISE_TILE * tiles(width, DEPTHWISE_TILE))


def _without_weights(
    filters: Filters, source: Tensor, exponents: np.ndarray, shape: Shape, wish: Wish
) -> tuple[Step, np.ndarray]:
    """The step with its filters' records, and the codes of the filters that can show at all."""
    filters = filters.safe_from_overflow(exponents, wish.exponents[wish.order])
    product = filters.powers + exponents + 32
    before = wish.exponents_for(product - _LARGEST_POWER, exponents_to_hold(filters.bias))
    powers = product - before
    table = records(
        _FILTER,
        bias=np.rint(np.ldexp(filters.bias, 15 - before)),
        scale=4 * np.maximum(powers, 0) + filters.factors,
        widen=widening(wish.activation, before),
    )
    out = Tensor(shape, exponents_after(wish.activation, before))
    step = Step(Kind.CONV, wish.name, (source,), out, table, activation=wish.activation)
    step.fine_bits = filters.fine_bits
    return step, filters.codes * (powers >= 0)[:, None, None, None]


def _with(step: Step, kind: Kind, entries: bytes, counts: Counts) -> Step:
    step.kind, step.table, step.counts = kind, step.table + entries, counts
    return step


def _in_parts(codes: np.ndarray, fine_bits: int) -> np.ndarray:
    """Each list, or its high bytes and then what they leave."""
    if not fine_bits:
        return codes
    high = (codes + (1 << fine_bits - 1)) >> fine_bits
    return np.stack([high, codes - (high << fine_bits)], 1).reshape(-1, *codes.shape[1:])


def _as_staged(codes: np.ndarray, window: Window) -> np.ndarray:
    """The last two axes become the window's rows, its columns in a staged line, and its phases."""
    columns, stride = window.line_words(1), window.stride[1]
    spread = np.zeros((*codes.shape[:-2], window.span(0), columns * stride), codes.dtype)
    spread[..., :: window.dilation[0], : window.span(1) : window.dilation[1]] = codes
    return spread.reshape(*spread.shape[:-1], columns, stride)[..., : window.phases]
