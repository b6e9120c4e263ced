"""Merging neighbouring nodes: BatchNorm into its convolution, padding into its window."""

from dataclasses import replace

import numpy as np

from prunery_runtime.graph.checks import LOWEST
from prunery_runtime.graph.graph import Graph, Node, sample_padding


def fold(graph: Graph) -> Graph:
    uses = graph.uses()
    folded, new = graph.blank(), [0]
    for node in graph.nodes[1:]:
        sole_reader = len(node.inputs) == 1 and uses[node.inputs[0]] == 1
        node = replace(node, inputs=tuple(new[source] for source in node.inputs))
        if len(node.inputs) == 1:
            node = _merged(folded, folded.nodes[node.inputs[0]], node, sole_reader) or node
        if node.op == "gather":
            new.append(folded.gather(node.inputs, node.tensors["index"]))
            # Where a gather vanishes, its readers join those of its source.
            uses[len(new) - 1] += new[-1] in node.inputs
        else:
            new.append(folded.add(node))
    return folded.ending_at(new[-1])


def _merged(graph: Graph, first: Node, second: Node, sole_reader: bool) -> Node | None:
    if second.op == "affine" and first.op in ("conv", "affine") and sole_reader:
        factor, offset = ("weight", "bias") if first.op == "conv" else ("scale", "shift")
        scale, shift = second.tensors["scale"], second.tensors["shift"]
        scaled = first.tensors[factor] * scale.reshape(-1, *[1] * (first.tensors[factor].ndim - 1))
        return replace(
            first, tensors={factor: scaled, offset: first.tensors[offset] * scale + shift}
        )
    if second.op == first.op == "gather":
        index = np.append(first.tensors["index"], np.int32(-1))[second.tensors["index"]]
        return replace(first, tensors={"index": index})
    if first.op == "sample" and (padding := sample_padding(graph, first)):
        total = [a + b for a, b in zip(padding, second.attrs.get("padding", padding), strict=True)]
        into_conv = second.op == "conv" and first.attrs["fill"] == 0
        into_pool = second.op == "pool" and second.attrs["kind"] == "max"
        into_pool = into_pool and first.attrs["fill"] == LOWEST
        if into_conv or (into_pool and max(total) < min(second.attrs["kernel"])):
            return replace(second, inputs=first.inputs, attrs={**second.attrs, "padding": total})
    return None
