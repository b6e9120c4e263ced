"""Which layers are dense enough for a dense kernel.

The choice rests on the model alone, so that an int16 one gives the same bits on every processor.
"""

import math

import numpy as np

from prunery_runtime.graph.graph import Node
from prunery_runtime.graph.tensors import RoundedTensor, SparseTensor

# Shares of surviving weights. In float32, above the first, a kernel that reuses each load is
# faster. On a single pixel the sparse kernel uses one lane, so the second is low.
_FLOAT_ABOVE, _LINEAR_ABOVE, _DOT_ABOVE = 0.65, 0.15, 0.55
# Packing an input, or finishing an output, takes the dot kernel as long as this many weights.
_WEIGHTS_FOR_A_CHANNEL = 8
# A longer row's sum would leave its inputs under 10 bits.
_MOST_CODED_COLUMNS = 1 << 14


def _share(node: Node, less: int = 0) -> float:
    if node.op != "conv" or node.attrs["groups"] > 1:
        return 0.0
    weight = node.tensors["weight"]
    count = len(weight.values) if isinstance(weight, SparseTensor) else np.count_nonzero(weight)
    return (count - less) / math.prod(weight.shape)


def is_linear(node: Node) -> bool:
    """Such a layer reads and writes float32 in any model."""
    return node.shape[1:] == (1, 1) and _share(node) > _LINEAR_ABOVE


def is_dense_in_float32(node: Node) -> bool:
    return is_linear(node) or _share(node) > _FLOAT_ABOVE


def is_coded(node: Node) -> bool:
    """Whether its 8-bit weights can be multiplied as they are."""
    weight = node.tensors.get("weight")
    is_bytes = isinstance(weight, RoundedTensor) and weight.bits == 8
    return is_bytes and math.prod(node.tensors["weight"].shape[1:]) <= _MOST_CODED_COLUMNS


def takes_dot_products(node: Node) -> bool:
    """For a layer that computes in int16."""
    if not is_coded(node) or is_linear(node):
        return False
    height, *others = node.tensors["weight"].shape
    return _share(node, _WEIGHTS_FOR_A_CHANNEL * (height + math.prod(others))) > _DOT_ABOVE
