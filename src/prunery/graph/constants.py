"""Finding channels that are the same at every pixel of every image, and folding them forward."""

from dataclasses import replace

import numpy as np

from prunery.graph.functions import ACTIVATIONS, BINARY
from prunery.graph.graph import Graph, Node

# One number for each channel of a node: its constant value, or NaN if it varies.
Constants = np.ndarray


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
                values = _constants(folded, added, [constants[i] for i in added.inputs])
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


def _constants(graph: Graph, node: Node, incoming: list[Constants]) -> Constants:
    attrs, tensors = node.attrs, node.tensors
    match node.op:
        case "conv":
            return np.where(tensors["weight"].any((1, 2, 3)), np.nan, tensors["bias"].astype(float))
        case "affine":
            scale = tensors["scale"]
            return np.where(scale == 0, 0, incoming[0] * scale) + tensors["shift"]
        case "activation":
            return ACTIVATIONS[attrs["kind"]][1](incoming[0], *attrs["parameters"])
        case "binary":
            annulled = (attrs["kind"] == "mul") & ((incoming[0] == 0) | (incoming[1] == 0))
            return np.where(annulled, 0, BINARY[attrs["kind"]](*incoming))
        case "pool" if attrs["kind"] == "avg_padded" and any(attrs["padding"]):
            return np.where(incoming[0] == 0, 0, np.nan)
        case "sample" if min(tensors["rows"].min(), tensors["columns"].min()) < 0:
            return np.where(incoming[0] == attrs["fill"], incoming[0], np.nan)
        case "pool" | "sample" | "resize":
            return incoming[0]
        case "gather":
            return np.concatenate([*incoming, [0]])[tensors["index"]]
        case "flatten":
            return np.repeat(incoming[0], node.shape[0] // graph.nodes[node.inputs[0]].shape[0])
    return np.full(node.shape[0], np.nan)
