"""Finding channels that are the same at every pixel of every image, and folding them forward."""

from dataclasses import replace

import numpy as np

from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.record import Constants


def fold_constants(graph: Graph) -> tuple[Graph, list[Constants]]:
    """A graph whose convolutions no longer read constant channels, and each node's constants."""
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
    ones = graph.add(Node("constant", tensors={"value": plane}))
    bias_map = graph.add(node, inputs=(ones,), tensors={"weight": edge, "bias": 0 * bias})
    return graph.binary("add", graph.add(node, tensors={"weight": weight, "bias": bias}), bias_map)
