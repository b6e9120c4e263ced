"""Which channels must be removed together.

Channels that meet in an add, a gate or a convolution's group form one unit. Units that pass
through the same nodes form a group, in which any can stand in for another.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from prunery_runtime.graph.graph import Graph


@dataclass(frozen=True)
class Coupling:
    # For each node, the unit of each of its channels.
    units: list[np.ndarray]
    groups: list[np.ndarray]
    # Units that cannot be removed, with the reason.
    pinned: dict[int, str]


def find_coupling(graph: Graph, pinned_nodes: dict[int, str]) -> Coupling:
    units = _units(graph)
    reasons = {len(graph.nodes) - 1: "it is the model's output"}
    for number, node in enumerate(graph.nodes):
        if node.operation.pins:
            reasons |= dict.fromkeys((number, *node.inputs), node.operation.pins)
    pinned = {
        unit: reason
        for number, reason in (reasons | pinned_nodes).items()
        for unit in units[number].tolist()
    }
    routes: dict[int, list[tuple[int, int]]] = defaultdict(list)
    made: set[int] = set()
    for number, node in enumerate(graph.nodes):
        parts = 1
        if node.op == "conv":
            made.update(units[number].tolist())
            # Each group of a convolution that keeps all its groups must lose equally many.
            goes_whole = node.operation.links(units[number], units[node.inputs[0]])
            parts = 1 if goes_whole else node.attrs["groups"]
        for source in (number, *node.inputs) if parts > 1 else (number,):
            for part, members in enumerate(np.split(units[source], parts)):
                for unit in np.unique(members).tolist():
                    routes[unit].append((number, part))
    groups: dict[tuple[tuple[int, int], ...], list[int]] = defaultdict(list)
    for unit in sorted(made - pinned.keys()):
        groups[tuple(routes[unit])].append(unit)
    return Coupling(units, [np.array(group) for group in groups.values()], pinned)


def _units(graph: Graph) -> list[np.ndarray]:
    ids: list[np.ndarray] = []
    links = [(np.zeros(0, int), np.zeros(0, int))]
    shared: dict[str, np.ndarray] = {}
    count = 0
    for node in graph.nodes:
        own = count + np.arange(node.shape[0])
        count += len(own)
        links += node.operation.links(own, *(ids[source] for source in node.inputs))
        # A layer that runs twice has one set of filters.
        links += [(own, shared.setdefault(name, own)) for name in node.parameters]
        ids.append(own)
    left, right = (np.concatenate(side) for side in zip(*links, strict=True))
    _, unit_of = connected_components(
        coo_array((np.ones(len(left)), (left, right)), (count, count))
    )
    return [unit_of[each] for each in ids]
