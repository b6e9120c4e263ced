"""How many weights a run removed."""

from collections import Counter

import numpy as np
from torch import Tensor

from prunery.graph.graph import Graph
from prunery.runs.result import Layer


def weight_counts(
    weights: dict[str, Tensor], by_filter: bool, whole: Graph, delivered: Graph
) -> list[Layer]:
    kept = {name: int(weight.count_nonzero()) for name, weight in weights.items()}
    if by_filter:
        # A removed filter takes along the next layer's weights that read it.
        left = _nonzero(delivered)
        kept |= {name: min(kept[name], left[name]) for name in kept.keys() & _nonzero(whole)}
    return [Layer(name=name, weights=w.numel(), nonzero=kept[name]) for name, w in weights.items()]


def _nonzero(graph: Graph) -> Counter[str]:
    """By layer. One that runs twice has two nodes, and one set of weights."""
    counts: Counter[str] = Counter()
    for node in graph.nodes:
        if node.op == "conv":
            counts[node.name] = max(
                counts[node.name], int(np.count_nonzero(node.tensors["weight"]))
            )
    return counts
