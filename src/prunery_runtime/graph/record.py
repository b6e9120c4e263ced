"""What the passes ask of an operation's record, and the usual answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from prunery_runtime.graph.checks import Fields

Shape = tuple[int, int, int]
# One number for each channel: its value if that is the same everywhere, else NaN.
Constants = np.ndarray
Channels = np.ndarray
Links = list[tuple[Channels, Channels]]


@dataclass
class Operation:
    """What the passes ask about a node. By default, every output channel reads every input.

    A method takes one argument for each input; `Any, **_` lets a record name its own.
    """

    attrs: Fields
    tensors: Fields
    channels: int

    fields: ClassVar[str] = ""
    # Why no filter that it meets may be chosen for removal.
    pins: ClassVar[str] = ""

    def shape(self, *inputs: Any, **_: Any) -> Sequence[int]:
        """The output's shape. It checks each field, and the operation's own limits."""
        raise NotImplementedError

    def macs(self, *inputs: Any, **_: Any) -> int:
        """Multiply-accumulates for one pixel of the output."""
        return 0

    def has_own_range(self) -> bool:
        """Not if it only chooses among its inputs' values."""
        return True

    def constants(self, *inputs: Any, **_: Any) -> Constants:
        return np.full(self.channels, np.nan)

    def links(self, own: Channels, *inputs: Any, **_: Any) -> Links:
        """Pairs of channels that can only be removed together."""
        return []

    def reads(self, wanted: Channels, *widths: Any, **_: Any) -> tuple[Channels, ...]:
        """The channels to compute so as to have those wanted, then those read of each input."""
        return tuple(np.arange(width) for width in (self.channels, *widths))

    def narrowed(self, kept: Channels, *reads: Any, **_: Any) -> tuple[Fields, Fields]:
        """The attributes and tensors of a node that computes and reads only these channels."""
        return self.attrs, self.tensors


class Channelwise(Operation):
    """Each output channel reads only the same channel of its inputs."""

    def constants(self, *inputs: Any, **_: Any) -> Constants:
        return inputs[0]

    def links(self, own: Channels, *inputs: Channels) -> Links:
        return [(own, each) for each in inputs]

    def reads(self, wanted: Channels, *widths: int) -> tuple[Channels, ...]:
        return (wanted,) * (1 + len(widths))
