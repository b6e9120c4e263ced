"""What lets a graph run in 16-bit integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from prunery_runtime.graph.checks import require
from prunery_runtime.graph.graph import Graph

LEAST_EXPONENT, GREATEST_EXPONENT = -60, 60


@dataclass(frozen=True)
class Ranges:
    """By node number: each channel's values lie within 2 to the power of its exponent.

    The convolutions in `in_float32` compute in float32. Those in `byte_inputs` round their inputs
    to 8 bits, if they are dense enough for dot products.
    """

    exponents: Mapping[int, np.ndarray] = field(repr=False)
    in_float32: frozenset[int] = frozenset()
    byte_inputs: frozenset[int] = frozenset()

    def check(self, graph: Graph) -> None:
        for exponents in self.exponents.values():
            inside = exponents.min() >= LEAST_EXPONENT and exponents.max() <= GREATEST_EXPONENT
            require(inside, "a channel's range is out of bounds")
        convs = {number for number, node in enumerate(graph.nodes) if node.op == "conv"}
        require(self.in_float32 | self.byte_inputs <= convs, "only a convolution has a number type")
