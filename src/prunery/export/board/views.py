"""A node's value as channels of a tensor, so that choosing and scaling them takes no step."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from prunery.export.board.activations import exponents_before
from prunery.export.board.steps import Activation, Tensor


@dataclass(frozen=True)
class View:
    """Channel c is scale[c] * tensor[index[c]] + shift[c], and an index of -1 reads zeros.

    Each lies within 2 to the power of its exponent. If the view is `flat`, the index counts the
    halves of the whole tensor's words.
    """

    tensor: Tensor
    index: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    exponents: np.ndarray
    flat: bool = False

    @classmethod
    def of(cls, tensor: Tensor, order: np.ndarray | None = None) -> Self:
        """The tensor's n-th channel is the view's order[n]."""
        count = tensor.shape[0]
        index = np.arange(count) if order is None else np.argsort(order)
        return cls(tensor, index, np.ones(count), np.zeros(count), tensor.exponents[index])

    def chosen(self, channels: np.ndarray) -> Self:
        def pick(values: np.ndarray, otherwise: float) -> np.ndarray:
            return np.append(values, otherwise).astype(values.dtype)[channels]

        return replace(
            self,
            index=pick(self.index, -1),
            scale=pick(self.scale, 1),
            shift=pick(self.shift, 0),
            exponents=pick(self.exponents, self.exponents.min()),
        )

    def scaled(self, scale: np.ndarray | float, shift: np.ndarray | float = 0.0) -> Self:
        return replace(self, scale=self.scale * scale, shift=self.shift * scale + shift)

    def flattened(self) -> Self:
        _, height, width = self.tensor.shape
        pixels = height * width
        each = self.chosen(np.repeat(np.arange(len(self.index)), pixels))
        places = (each.index // 2 * pixels + np.arange(len(each.index)) % pixels) * 2
        index = np.where(each.index < 0, -1, places + each.index % 2)
        return replace(each, index=index, flat=True)

    @property
    def live(self) -> np.ndarray:
        return self.index >= 0

    @property
    def stored_exponents(self) -> np.ndarray:
        """Of the tensor's channel that each reads."""
        pixels = self.tensor.shape[1] * self.tensor.shape[2] if self.flat else 1
        channels = self.index // (2 * pixels) * 2 + self.index % 2
        return self.tensor.exponents[channels * self.live]

    @property
    def only_chooses(self) -> bool:
        return bool((self.scale == 1).all() and not self.shift.any())

    @property
    def repeats(self) -> bool:
        return len(np.unique(self.index[self.live])) < self.live.sum()

    @property
    def is_reordering(self) -> bool:
        every = np.arange(self.tensor.shape[0])
        return self.only_chooses and np.array_equal(np.sort(self.index), every)


class Wish(NamedTuple):
    """What is asked of a step's output: its activation, a range for each channel before that, the
    order of the channels, and whether they must share one exponent, as a layer's inputs do."""

    name: str
    activation: Activation
    exponents: np.ndarray
    order: np.ndarray
    uniform: bool

    def exponents_for(self, *least: np.ndarray) -> np.ndarray:
        """In the step's order, as the `least` are."""
        exponents = np.max([self.exponents[self.order], *least], 0).astype(int)
        exponents = np.full_like(exponents, exponents.max()) if self.uniform else exponents
        return exponents_before(self.activation, exponents)


def exponents_to_hold(values: np.ndarray) -> np.ndarray:
    return np.where(values == 0, -128, np.frexp(np.abs(values) * 1.001)[1])


def records(layout: np.dtype, **columns: np.ndarray | int) -> bytes:
    table = np.zeros(np.broadcast(*columns.values()).shape, layout)
    for name, values in columns.items():
        table[name] = values
    return table.tobytes()
