"""Choosing filters to remove."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from prunery.importers.capture.capture import capture
from prunery.pruning.coupling import Coupling, find_coupling
from prunery.pruning.scope import excluded_layers
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.graph import Graph


@dataclass(frozen=True)
class Quotas:
    """How many units each coupled group keeps. `rows` gives each row's unit, by parameter name."""

    rows: dict[str, np.ndarray]
    groups: list[tuple[np.ndarray, int]]

    def kept(self, scores: np.ndarray, progress: float = 1.0) -> np.ndarray:
        """The units left when this fraction of each group's losses has gone, lowest score first."""
        kept = np.ones(len(scores), bool)
        for group, count in self.groups:
            left = len(group) - int(progress * (len(group) - count))
            kept[group[np.argsort(-scores[group], kind="stable")[left:]]] = False
        return kept


@dataclass(frozen=True)
class FilterChoice:
    """`masks` gives the rows kept, by parameter name, and `left_whole` a reason by layer name.

    `achieved` is the fraction of filters kept, in the layers that could be pruned.
    """

    masks: dict[str, Tensor] = field(repr=False)
    left_whole: dict[str, str]
    asked: float
    achieved: float
    quotas: Quotas = field(repr=False)
    scores: np.ndarray = field(repr=False)


def choose_filters(
    model: nn.Module, example: Tensor, keep: float, *, round_to: int, exclude: Sequence[str]
) -> FilterChoice:
    if not 0 < keep <= 1 or round_to < 1:
        raise PruneryError(
            f"keep is a fraction above 0 and at most 1, not {keep}; round_to is 1 or more."
        )
    graph = capture(model, example)
    excluded = excluded_layers(model, exclude)
    convs = {number: node for number, node in enumerate(graph.nodes) if node.op == "conv"}
    pinned = {n: "its weight is computed" for n, node in convs.items() if not node.parameters}
    pinned |= {n: "it is excluded" for n, node in convs.items() if node.name in excluded}
    coupling = find_coupling(graph, pinned)
    scores, width = _importance(graph, coupling)
    groups = [
        (group, _rounded(len(group), keep, round_to // math.gcd(round_to, int(width[group].max()))))
        for group in coupling.groups
    ]
    rows = {
        name: units
        for node, units in zip(graph.nodes, coupling.units, strict=True)
        for name in node.parameters
    }
    quotas = Quotas(rows, groups)
    kept = quotas.kept(scores)
    masks = {name: torch.from_numpy(kept[units]) for name, units in rows.items()}
    masks = {name: mask for name, mask in masks.items() if not mask.all()}
    left_whole, prunable = {}, []
    for number, node in convs.items():
        reasons = [coupling.pinned.get(unit) for unit in coupling.units[number].tolist()]
        if all(reasons):
            left_whole[node.name or f"node {number}"] = str(reasons[0])
        else:
            prunable.extend(kept[coupling.units[number]])
    return FilterChoice(masks, left_whole, keep, float(np.mean(prunable or [1])), quotas, scores)


def _rounded(size: int, keep: float, multiple: int) -> int:
    """Runtimes pad channels to whole vectors, so odd widths save nothing, unless very narrow."""
    multiple = multiple if size * keep >= multiple and size >= 2 * multiple else 1
    return size if keep == 1 else min(size, max(1, round(size * keep / multiple)) * multiple)


def _importance(graph: Graph, coupling: Coupling) -> tuple[np.ndarray, np.ndarray]:
    """For each unit, how strongly it is written times how strongly read; and its channels.

    BatchNorm's gain counts only if it is zero: large gains come with biases that keep a channel
    mostly off, and keeping those does worse than choosing at random.
    """
    count = 1 + max(int(units.max()) for units in coupling.units)
    written, read, width = np.zeros(count), np.zeros(count), np.ones(count, int)
    live = {n.inputs[0]: n.tensors["scale"] != 0 for n in graph.nodes if n.op == "affine"}
    for number, node in enumerate(graph.nodes):
        if node.op != "conv":
            continue
        squares = np.square(node.tensors["weight"]).sum((2, 3))
        squares = squares * live.get(number, np.ones(1))[:, None]
        columns = squares.reshape(node.attrs["groups"], -1, squares.shape[1]).sum(1).ravel()
        for total, source, sums in (
            (written, number, squares.sum(1)),
            (read, node.inputs[0], columns),
        ):
            np.add.at(total, coupling.units[source], sums / (sums.mean() or 1))
        width = np.maximum(width, np.bincount(coupling.units[number], minlength=count))
    return written * read, width


def convolution_filters(
    model: nn.Module, example: Tensor, *, shortcuts: bool, exclude: Sequence[str] = ()
) -> dict[str, list[str]]:
    """Each convolution's weight, with the bias and BatchNorm behind it, for soft filter pruning."""
    return filters_of(model, capture(model, example), shortcuts=shortcuts, exclude=exclude)


def filters_of(
    model: nn.Module, graph: Graph, *, shortcuts: bool, exclude: Sequence[str] = ()
) -> dict[str, list[str]]:
    uses = graph.uses()
    norms = {node.inputs[0]: node for node in graph.nodes if node.op == "affine"}
    convs = [(n, node) for n, node in enumerate(graph.nodes) if node.op == "conv"]
    skipped = excluded_layers(model, exclude) | {convs[-1][1].name}
    skipped |= set() if shortcuts else _projection_shortcuts(fold(graph))
    filters = {}
    for number, node in convs:
        if node.parameters and node.name not in skipped:
            behind = norms[number].parameters if number in norms and uses[number] == 1 else ()
            if model.get_parameter(node.parameters[0]).ndim == 4:
                filters[node.parameters[0]] = [*node.parameters[1:], *behind]
    return filters


def _projection_shortcuts(graph: Graph) -> set[str]:
    """1x1 convolutions that are added to a longer branch from the same tensor."""
    names = set()
    for add in graph.nodes:
        for one, other in (add.inputs, add.inputs[::-1]) if add.attrs.get("kind") == "add" else ():
            conv = graph.nodes[one]
            if conv.op == "conv" and conv.tensors["weight"].shape[2:] == (1, 1):
                source = conv.inputs[0]
                if graph.nodes[source].op == "pool":
                    source = graph.nodes[source].inputs[0]
                if source in graph.ancestors(other):
                    names.add(conv.name)
    return names
