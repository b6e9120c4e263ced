"""Ranking weights, and whole channels, by the harm of removing them for what that saves."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from prunery.pruning.budget import Layers
from prunery.pruning.by_cost import CostLimit
from prunery.pruning.coupling import find_coupling
from prunery_runtime.graph.graph import Graph

# A limit that is met already still counts for a little.
_LEAST_PRESSURE = 0.02


class Worth:
    """A channel is worth what its readers would lose, and costs every weight that writes or reads
    it. No weight ranks above its channels, so they go whole; and with its last, a block goes."""

    def __init__(self, graph: Graph, weights: Layers, limits: Sequence[CostLimit]) -> None:
        self.limits, coupling = limits, find_coupling(graph, {})
        self.count = 1 + max(int(units.max()) for units in coupling.units)
        # By layer: the unit of each filter, and of each input channel unless it has groups.
        self.written: dict[str, Tensor] = {}
        self.read: dict[str, Tensor] = {}
        pinned, priced = set(coupling.pinned), set()
        for units, node in zip(coupling.units, graph.nodes, strict=True):
            if node.op != "conv":
                continue
            weight, inputs = weights.get(node.name), coupling.units[node.inputs[0]]
            if weight is not None and len(units) == len(weight):
                self.written[node.name] = torch.tensor(units)
            if weight is not None and node.attrs["groups"] == 1 and len(inputs) == weight.shape[1]:
                self.read[node.name] = torch.tensor(inputs)
                priced.update(inputs.tolist())
            elif node.attrs["groups"] == 1 or not set(inputs) <= set(units):
                pinned.update(inputs.tolist())
        # Where some reader's loss is unknown, a channel's weights stand for themselves.
        pinned |= set(range(self.count)) - priced
        self.pinned = torch.tensor(sorted(pinned), dtype=torch.long)

    def __call__(self, harms: Layers, masks: Layers) -> Layers:
        prices = self._prices(masks)
        harm, cost = torch.zeros(2, self.count)
        for name, units in self.written.items():
            kept, (weight, channel) = masks[name].flatten(1).sum(1).cpu(), prices[name]
            cost.index_add_(0, units, weight * kept + channel * (kept > 0))
        for name, units in self.read.items():
            harm.index_add_(0, units, _by_column(harms[name]))
            cost.index_add_(0, units, prices[name][0] * _by_column(masks[name]))
        worth = (harm / cost.clamp(min=1e-30)).index_fill_(0, self.pinned, math.inf)
        scores = {name: each / prices[name][0] for name, each in harms.items()}
        for axis, layers in enumerate((self.written, self.read)):
            for name, units in layers.items():
                score = scores[name]
                shape = [-1 if each == axis else 1 for each in range(score.ndim)]
                scores[name] = torch.minimum(score, worth[units].view(shape).to(score.device))
        return scores

    def _prices(self, masks: Layers) -> dict[str, tuple[float, float]]:
        """Of a weight and of a filter, over all limits. The furthest one counts for most."""
        prices = dict.fromkeys(masks, (0.0, 0.0))
        for limit in self.limits:
            cost = max(limit.costs.of_weights(masks), 1e-12)
            share = max(_LEAST_PRESSURE, math.log(cost / limit.room)) / cost
            for name, (weight, channel) in prices.items():
                price = limit.costs.prices[name]
                prices[name] = weight + share * price.weight, channel + share * price.channel
        return prices


def _by_column(values: Tensor) -> Tensor:
    return values.transpose(0, 1).flatten(1).sum(1).float().cpu()
