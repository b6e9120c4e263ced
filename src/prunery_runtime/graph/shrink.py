"""Removing every channel that is constant or that nothing reads.

Pruned filters and the channels that extreme sparsity leaves dead go in this one pass.
"""

import numpy as np

from prunery_runtime.graph.fold import fold, fold_constants
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.record import Channels, Constants


def shrink(graph: Graph) -> Graph:
    """A graph with the same outputs, BatchNorm folded and dead channels gone."""
    graph, constants = fold_constants(fold(graph))
    return fold(_Shrinker(graph, constants).build())


def ignores_input(graph: Graph) -> bool:
    """Whether zeros have cut every path from the image to the output."""
    graph, constants = fold_constants(fold(graph))
    return bool(np.isfinite(constants[-1]).all()) or not _Shrinker(graph, constants).reads_input


class _Shrinker:
    """`kept[n]` are the channels that node n still computes; `reads[n]`, those it needs."""

    def __init__(self, graph: Graph, constants: list[Constants]) -> None:
        self.graph, self.constants = graph, constants
        self.follows_input = graph.follows_input()
        self.kept: dict[int, Channels] = {0: np.arange(graph.input_shape[0])}
        self.reads: dict[int, dict[int, Channels]] = {}
        last = len(graph.nodes) - 1
        needed = {last: np.ones(graph.output_shape[0], bool)}
        for number in range(last, 0, -1):
            if number not in needed:
                continue
            varying = np.flatnonzero(needed[number] & np.isnan(constants[number]))
            # A node that is read keeps one channel at least, to carry the batch and the size.
            self._plan(number, varying if len(varying) else np.zeros(1, int))
            for source, channels in self.reads[number].items():
                needed.setdefault(source, np.zeros(len(constants[source]), bool))[channels] = True
        self.reads_input = 0 in needed and bool(needed[0].any())

    def _plan(self, number: int, kept: Channels) -> None:
        node = self.graph.nodes[number]
        widths = (self.graph.nodes[source].shape[0] for source in node.inputs)
        kept, *reads = node.operation.reads(kept, *widths)
        # An input of which nothing is read goes, but for one to carry the batch and the size.
        pairs = list(zip(node.inputs, reads, strict=True))
        self.kept[number], self.reads[number] = kept, {}
        for source, channels in [pair for pair in pairs if len(pair[1])] or pairs[:1]:
            if source in self._live_operands(node, kept):
                earlier = self.reads[number].get(source, channels)
                self.reads[number][source] = np.union1d(earlier, channels)

    def _live_operands(self, node: Node, kept: Channels) -> tuple[int, ...]:
        """An add needs only one operand if the other, a dead branch, is all constants."""
        if node.op == "binary" and node.attrs["kind"] == "add":
            for live, other in (node.inputs, node.inputs[::-1]):
                stands_alone = (
                    self.follows_input[live] and self.graph.nodes[live].shape == node.shape
                )
                if stands_alone and np.isfinite(self.constants[other][kept]).all():
                    return (live,)
        return node.inputs

    def build(self) -> Graph:
        self.result, self.new = self.graph.blank(), {0: 0}
        for number in sorted(self.reads):
            self.new[number] = self._rebuild(number)
        output = self._provide(len(self.graph.nodes) - 1, np.arange(self.graph.output_shape[0]))
        return self.result.ending_at(output)

    def _provide(self, source: int, channels: Channels) -> int:
        """A new node with just these channels of an old one, removed constants put back."""
        place = np.full(len(self.constants[source]), -1)
        place[self.kept[source]] = np.arange(len(self.kept[source]))
        gathered = self.result.gather([self.new[source]], place[channels])
        shift = np.where(place[channels] < 0, self.constants[source][channels], 0)
        return self.result.affine(gathered, 1, shift) if shift.any() else gathered

    def _rebuild(self, number: int) -> int:
        node, kept, reads = self.graph.nodes[number], self.kept[number], self.reads[number]
        if node.op == "gather":
            return self._rebuild_gather(node, kept, reads)
        if node.op == "conv" and node.attrs["groups"] == 1:
            # Taking all that the source kept, zero columns included, saves a gather.
            reads = {source: self.kept[source] for source in reads}
        provided = {source: self._provide(source, channels) for source, channels in reads.items()}
        if dead := [source for source in node.inputs if source not in provided]:
            return self.result.affine(
                next(iter(provided.values())), 1, self.constants[dead[0]][kept]
            )
        attrs, tensors = node.operation.narrowed(kept, *(reads[each] for each in node.inputs))
        inputs = tuple(provided[source] for source in node.inputs)
        return self.result.add(node, inputs=inputs, attrs=attrs, tensors=tensors)

    def _rebuild_gather(self, node: Node, kept: Channels, reads: dict[int, Channels]) -> int:
        inputs, places, total = [], {}, 0
        for source, channels in reads.items():
            at_hand = np.isin(channels, self.kept[source]).all()
            have = self.kept[source] if at_hand else channels
            inputs.append(self.new[source] if at_hand else self._provide(source, channels))
            places[source] = np.full(len(self.constants[source]), -1)
            places[source][have] = total + np.arange(len(have))
            total += len(have)
        unread = {source: np.full(len(self.constants[source]), -1) for source in node.inputs}
        lookup = np.concatenate([*((unread | places)[source] for source in node.inputs), [-1]])
        return self.result.gather(inputs, lookup[node.tensors["index"][kept]])
