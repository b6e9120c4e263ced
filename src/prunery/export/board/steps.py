"""What a board runs: steps that write tensors. templates/kernels.c has a kernel for each kind."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.record import Shape

# Pixels that one pass over a filter's weights serves.
TILE, DEPTHWISE_TILE = 8, 4
LOWEST_VALUE = -32768


class UnfitError(PruneryError):
    """The model has something for which boards have no kernel."""


class Kind(IntEnum):
    INPUT = 0
    POINTWISE = 1
    CONV = 2
    DEPTHWISE = 3
    MASKED_LINEAR = 4
    SPARSE_LINEAR = 5
    SUM = 6
    PRODUCT = 7
    MEAN = 8
    LARGEST = 9
    NARROW = 10
    WIDEN = 11


LINEAR_KINDS = (Kind.MASKED_LINEAR, Kind.SPARSE_LINEAR)


class Function(IntEnum):
    NONE = 0
    RELU = 1
    CLIP = 2
    LEAKY = 3
    HARDSWISH = 4
    # The value times a tabled curve of it, and that curve alone.
    GATED = 5
    CURVE = 6


class Activation(NamedTuple):
    function: Function = Function.NONE
    low: int = 0
    high: int = 0
    curve: bytes = b""


@dataclass(eq=False)
class Tensor:
    """16-bit values, of which 2^15 stands for 2 to the power of the channel's exponent.

    A 32-bit word holds one pixel of a pair of channels, since one instruction can multiply both.
    Each pair has a ring of as many rows as are needed at once.
    """

    shape: Shape
    exponents: np.ndarray
    # For one row of one pair.
    row_words: int = 0

    def __post_init__(self) -> None:
        self.row_words = self.row_words or self.shape[2]

    @property
    def pairs(self) -> int:
        return (self.shape[0] + 1) // 2

    @property
    def height(self) -> int:
        return self.shape[1]

    @property
    def is_pixel(self) -> bool:
        return self.shape[1:] == (1, 1)

    def words(self, rows: int) -> int:
        return self.pairs * rows * self.row_words


class Window(NamedTuple):
    """Each is down, then across. `before` is the padding at the top and on the left."""

    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    before: tuple[int, int] = (0, 0)

    def span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    @property
    def phases(self) -> int:
        """A row is staged as this many lines, each of every stride-th pixel."""
        return min(self.stride[1], self.span(1))

    def line_words(self, pixels: int) -> int:
        return pixels + (self.span(1) - 1) // self.stride[1]


class Counts(NamedTuple):
    """Of a step's table, for the estimate of its time."""

    weights: int = 0
    entries: int = 0
    jumps: int = 0


@dataclass(eq=False)
class Step:
    kind: Kind
    name: str
    inputs: tuple[Tensor, ...]
    out: Tensor
    table: bytes = b""
    window: Window = field(default_factory=Window)
    activation: Activation = field(default_factory=Activation)
    counts: Counts = field(default_factory=Counts)
    # With more than 8 bits, each weight is in two parts, and the second has this many.
    fine_bits: int = 0
    # What lies outside the picture.
    fill: int = 0
    # The inputs whose memory the output may take, row by row.
    may_overwrite: tuple[Tensor, ...] = ()

    @property
    def rows(self) -> int:
        """How many it goes through."""
        return (self.inputs[0] if self.kind == Kind.MEAN else self.out).height

    def reads(self, tensor: Tensor, row: int, count: int) -> range:
        """The rows of an input that so many of its own need."""
        if self.kind in LINEAR_KINDS or (tensor.is_pixel and len(self.inputs) == 2):
            return range(tensor.height)
        stride, top = self.window.stride[0], self.window.before[0]
        stop = (row + count - 1) * stride - top + self.window.span(0)
        return range(max(0, row * stride - top), min(tensor.height, stop))


def tiles(pixels: int, tile: int = TILE) -> int:
    return -(-pixels // tile)
