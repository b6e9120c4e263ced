"""Folding BatchNorm into its convolution, padding into its window, and constants into biases."""

from dataclasses import replace

import numpy as np

from prunery_runtime.graph.checks import LOWEST
from prunery_runtime.graph.graph import Graph, Node, sample_padding
from prunery_runtime.graph.record import Constants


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


def fold_constants(graph: Graph) -> tuple[Graph, list[Constants]]:
    """A graph whose convolutions no longer read constant channels, and each node's constants.

    A constant channel is the same at every pixel of every image.
    """
    folded, new = graph.blank(), [0]
    constants = [np.full(graph.input_shape[0], np.nan)]
    for node in graph.nodes[1:]:
        node = replace(node, inputs=tuple(new[source] for source in node.inputs))
        if node.op == "conv":
            new.append(_add_folded_conv(folded, node, constants[node.inputs[0]]))
        else:
            new.append(folded.add(node))
        for added in folded.nodes[len(constants) :]:
            with np.errstate(all="ignore"):
                values = added.operation.constants(*(constants[i] for i in added.inputs))
            constants.append(np.where(np.isfinite(values), values, np.nan))
    return folded, constants


def _add_folded_conv(graph: Graph, node: Node, incoming: Constants) -> int:
    groups, padded = node.attrs["groups"], any(node.attrs["padding"])
    foldable = incoming == 0 if padded and groups > 1 else ~np.isnan(incoming)
    if not foldable.any():
        return graph.add(node)
    weight, bias = node.tensors["weight"], node.tensors["bias"]
    by_group = weight.reshape(groups, -1, *weight.shape[1:])
    values = np.where(foldable, incoming, 0).astype(np.float32).reshape(groups, -1)
    edge = np.einsum("goiyx,gi->goyx", by_group, values).reshape(len(bias), 1, *weight.shape[2:])
    weight = (by_group * ~foldable.reshape(groups, 1, -1, 1, 1)).reshape(weight.shape)
    if not padded or not edge.any():
        return graph.add(node, tensors={"weight": weight, "bias": bias + edge.sum((1, 2, 3))})
    # Behind zero padding a constant gives a bias map: the same window run over a plane of ones.
    plane = np.ones((1, *graph.nodes[node.inputs[0]].shape[1:]), np.float32)
    ones = graph.constant(plane)
    bias_map = graph.add(node, inputs=(ones,), tensors={"weight": edge, "bias": 0 * bias})
    return graph.binary("add", graph.add(node, tensors={"weight": weight, "bias": bias}), bias_map)
