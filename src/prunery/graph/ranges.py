"""What lets a graph run in 16-bit integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from prunery.graph.graph import Graph, Node
from prunery.graph.operations import LOWEST, require

LEAST_EXPONENT, GREATEST_EXPONENT = -60, 60


@dataclass(frozen=True)
class Ranges:
    """By node number: each channel's values lie within 2 to the power of its exponent.

    The convolutions in `wide` compute in float32.
    """

    exponents: Mapping[int, np.ndarray] = field(repr=False)
    wide: frozenset[int] = frozenset()

    def check(self, graph: Graph) -> None:
        for exponents in self.exponents.values():
            inside = exponents.min() >= LEAST_EXPONENT and exponents.max() <= GREATEST_EXPONENT
            require(inside, "a channel's range is out of bounds")
        convs = {number for number, node in enumerate(graph.nodes) if node.op == "conv"}
        require(self.wide <= convs, "only a convolution can be kept wide")


def has_own_range(node: Node) -> bool:
    """The others only choose among their inputs' values."""
    if node.op == "sample":
        return node.attrs["fill"] not in (0, LOWEST)
    chooses = node.op in ("pool", "resize") and node.attrs["kind"] == "max"
    return not (chooses or node.op in ("gather", "flatten") or node.attrs.get("kind") == "relu")
