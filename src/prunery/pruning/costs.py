"""What a weight and a live output channel cost, in the engine's time or in the file's bytes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from prunery_runtime.engine.lowering.geometry import FLOAT32, choose_geometries
from prunery_runtime.graph.graph import Graph


class Price(NamedTuple):
    weight: float
    channel: float


@dataclass(frozen=True)
class Costs:
    """A formula: `fixed`, plus each layer's kept weights and live filters at its prices.

    In the `paired` layers, the weights for two neighbouring input channels cost as much as one.
    """

    fixed: float
    prices: Mapping[str, Price]
    paired: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        prices = {name: Price(*each) for name, each in stored["prices"].items()}
        return cls(stored["fixed"], prices, tuple(stored.get("paired", ())))

    def of_weights(self, masks: Mapping[str, Tensor]) -> float:
        """The part that pruning can remove."""
        total = 0.0
        for name, mask in masks.items():
            kept, price = kept_by_filter(mask), self.prices[name]
            total += price.weight * int(kept.sum()) + price.channel * int(kept.count_nonzero())
        return total

    def of_dense(self, weights: Mapping[str, Tensor]) -> float:
        """The same, with every weight kept."""
        prices = self.prices
        return sum(
            prices[n].weight * w.numel() + prices[n].channel * len(w) for n, w in weights.items()
        )

    def shared(self, layer: str, mask: Tensor) -> Tensor:
        """For each filter, what one weight costs with its share of the channel. The last few
        weights of a filter are dear, since the whole channel goes with them."""
        price = self.prices[layer]
        return price.weight + price.channel / kept_by_filter(mask).clamp_(min=1)


def kept_by_filter(mask: Tensor) -> Tensor:
    return mask.sum(tuple(range(1, mask.dim())), keepdim=True)


class Rates(NamedTuple):
    """Nanoseconds for each of these. A vector is one of the output plane, unless it is `moved`
    by something other than a convolution."""

    call: float
    weight: float
    weight_vector: float
    channel: float
    channel_vector: float
    moved_vector: float


# Fitted on a Zen 5 by benchmarks/cost_model.py. --max-ms scales them by what it measures.
RATES = Rates(5400.0, 0.5, 0.34, 4.0, 0.5, 1.1)
# On a single pixel the lanes are output channels, so a weight costs this many times less.
_LINEAR_SPEED = 32
# The depthwise kernel multiplies zeros too, so nearly all of its time goes only with a channel.
_OWN_SHARE_OF_A_TAP = 0.05
_FUSED = ("activation", "affine", "binary", "gather")
# A weight is a code and a gap; a channel is a bias, and in int16 a step and a range.
_BYTES = {2: Price(1.7, 3.5), 4: Price(6.0, 4.0)}


def time_costs(
    graph: Graph, layers: Iterable[str], number: np.dtype, vector_bytes: int, rates: Rates = RATES
) -> Costs:
    """Milliseconds for an image. `graph` is folded, and `layers` are those that may be pruned."""
    geometries = choose_geometries(graph)

    def vectors(shape: tuple[int, ...], kind: np.dtype = number) -> int:
        return geometries[shape[1:]].of(kind).vectors(vector_bytes)

    def price(shape: tuple[int, ...]) -> np.ndarray:
        count = vectors(shape)
        weight = rates.weight + rates.weight_vector * count
        weight /= _LINEAR_SPEED if shape[1:] == (1, 1) else 1
        return 1e-6 * np.array([weight, rates.channel + rates.channel_vector * count])

    found = {name: np.zeros(2) for name in layers}
    moved, fixed = graph.input_shape[0] * vectors(graph.input_shape, FLOAT32), 1e-6 * rates.call
    for node, follows in zip(graph.nodes[1:], graph.follows_input()[1:], strict=True):
        if not follows or node.op in _FUSED:
            continue
        source = graph.nodes[node.inputs[0]].shape
        if node.op != "conv" or source[1:] != node.shape[1:]:
            moved += source[0] * vectors(source)
        if node.op == "conv" and node.name in found:
            weight, channel = price(node.shape)
            if node.attrs["groups"] == source[0] > 1:
                channel += (1 - _OWN_SHARE_OF_A_TAP) * weight * node.tensors["weight"][0].size
                weight *= _OWN_SHARE_OF_A_TAP
            found[node.name] += weight, channel
        elif node.op == "conv":
            counts = np.count_nonzero(node.tensors["weight"]), node.shape[0]
            fixed += float(price(node.shape) @ counts)
    # A layer whose weight another one applies has no node of its own name.
    typical = np.median(
        [each for each in found.values() if each.any()] or [price((1, 1, 1))], axis=0
    )
    prices = {n: Price(*(each if each.any() else typical).tolist()) for n, each in found.items()}
    return Costs(fixed + 1e-6 * rates.moved_vector * moved, prices)


def size_costs(layers: Iterable[str], number: np.dtype) -> Costs:
    """Bytes that the weights add to the model file."""
    return Costs(0.0, dict.fromkeys(layers, _BYTES[number.itemsize]))
