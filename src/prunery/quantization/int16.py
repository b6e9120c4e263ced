"""Rounding weights and choosing ranges, and widening the layers that cost accuracy."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from prunery.convert.logit_error import LARGEST_INT16_ERROR
from prunery.graph.graph import Graph, Node
from prunery.graph.model_file import ModelFile
from prunery.graph.ranges import GREATEST_EXPONENT, LEAST_EXPONENT, Ranges
from prunery.graph.tensors import RoundedTensor
from prunery.quantization.calibrate import Calibration, sensitivities

MOST_POINTS_LOST = 0.2
# A range is at least this many times the channel's peak, and up to twice that: a power of two.
_HEADROOM = 3
# A channel that calibration hardly woke may wake later.
_NARROWEST_SHARE_OF_A_LAYER = 1 / 64
_BIAS_BITS = 12


@dataclass(frozen=True)
class Quantized:
    """`fine` names the layers whose weights have 16 bits, and `wide` those that also compute in
    float32. Accuracies are in percent. It `fits` unless even the widest loses too much."""

    model: ModelFile
    fits: bool
    logit_error: float
    float_accuracy: float
    accuracy: float
    fine: tuple[str, ...]
    wide: tuple[str, ...]


def to_int16(
    model: ModelFile, seen: Calibration, fine: Collection[int] = (), wide: Collection[int] = ()
) -> ModelFile:
    """Convolutions get 8-bit weights, but for those numbered in `fine` or `wide`."""
    graph = model.graph.blank()
    for number, node in enumerate(model.graph.nodes[1:], 1):
        bits = 16 if number in fine or number in wide else 8
        graph.nodes.append(_rounded(node, bits, seen) if node.op == "conv" else node)
    return replace(
        model, graph=graph, ranges=Ranges(_exponents(model.graph, seen), frozenset(wide))
    )


def within_loss(
    model: ModelFile,
    seen: Calibration,
    judge: Callable[[ModelFile], tuple[float, float]],
    allowed: float = MOST_POINTS_LOST,
) -> Quantized:
    """Widen 0, 1, 2, 4... layers, the guiltiest first, until little enough accuracy is lost and
    the logits are near. `judge` gives a model's accuracy and the error of its logits."""
    before, count = judge(model)[0], 0
    remedies: list[tuple[int, bool]] = []
    while True:
        wide = {number for number, to_float in remedies[:count] if to_float}
        fine = {number for number, _ in remedies[:count]} - wide
        candidate = to_int16(model, seen, fine, wide)
        after, error = judge(candidate)
        if fits := before - after <= allowed + 1e-9 and error <= LARGEST_INT16_ERROR:
            break
        remedies = remedies or _remedies(model.graph, seen)
        if count >= len(remedies):
            break
        count = 2 * count or 1
    nodes = model.graph.nodes
    names = (tuple(nodes[n].name or f"node {n}" for n in sorted(each)) for each in (fine, wide))
    return Quantized(candidate, fits, error, before, after, *names)


def _terms(conv: Node, weights: np.ndarray, figures: np.ndarray) -> np.ndarray:
    """`weights`, by filter and input channel, each times its input channel's figure."""
    grouped = weights.reshape(conv.attrs["groups"], -1, weights.shape[1])
    return (grouped * figures.reshape(len(grouped), 1, -1)).reshape(weights.shape)


def _on_the_way(conv: Node, seen: Calibration) -> np.ndarray:
    """How large each filter's sum gets before its last term, since terms may cancel."""
    weight, source = np.asarray(conv.tensors["weight"]), conv.inputs[0]
    largest = _terms(conv, np.abs(weight).max((2, 3)), seen.peak[source]).max(1)
    drift = _terms(conv, weight.sum((2, 3)), seen.mean[source]).cumsum(1)
    variance = np.maximum(seen.mean_square[source] - seen.mean[source] ** 2, 0)
    spread = np.sqrt(_terms(conv, np.square(weight).sum((2, 3)), variance).sum(1))
    return np.maximum(largest, np.abs(drift + conv.tensors["bias"][:, None]).max(1) + spread)


def _rounded(conv: Node, bits: int, seen: Calibration) -> Node:
    weight = np.asarray(conv.tensors["weight"])
    rounded = RoundedTensor.rounding(weight, bits)
    # The bias takes up what rounding has moved the output by, on average.
    shift = _terms(conv, (weight - np.asarray(rounded)).sum((2, 3)), seen.mean[conv.inputs[0]])
    fraction, exponent = np.frexp(conv.tensors["bias"] + shift.sum(1))
    steps = 2.0 ** (_BIAS_BITS + bits - 8)
    bias = np.ldexp(np.rint(fraction * steps) / steps, exponent).astype(np.float32)
    return replace(conv, tensors={"weight": rounded, "bias": bias})


def _exponents(graph: Graph, seen: Calibration) -> dict[int, np.ndarray]:
    exponents = {}
    for number, node in enumerate(graph.nodes):
        if node.operation.has_own_range():
            peak = seen.peak[number].astype(float)
            needed = _HEADROOM * np.maximum(peak, _NARROWEST_SHARE_OF_A_LAYER * peak.max())
            if node.op == "conv":
                needed = np.maximum(needed, _HEADROOM * _on_the_way(node, seen))
            powers = np.ceil(np.log2(np.maximum(needed, 2.0**LEAST_EXPONENT)))
            exponents[number] = powers.clip(max=GREATEST_EXPONENT).astype(np.int8)
    return exponents


def _remedies(graph: Graph, seen: Calibration) -> list[tuple[int, bool]]:
    """Each convolution, for finer weights (False) and for float32 (True), in order of the noise
    that the remedy takes from the output for the weights that it touches."""
    exponents, worth = _exponents(graph, seen), {}
    for number, felt in sensitivities(graph, seen.images).items():
        conv = graph.nodes[number]
        weight = np.asarray(conv.tensors["weight"])
        errors = np.square(weight - np.asarray(RoundedTensor.rounding(weight, 8)))
        terms = np.count_nonzero(weight.reshape(len(weight), -1), axis=1)
        of_weights = _terms(conv, errors.sum((2, 3)), seen.mean_square[conv.inputs[0]]).sum(1)
        of_products = terms / 12 * np.exp2(2 * (exponents[number] - 15.0))
        for to_float, noise in ((False, of_weights), (True, of_products)):
            worth[number, to_float] = float(felt @ noise) / (1 + terms.sum()) ** 0.5
    return sorted(worth, key=worth.__getitem__, reverse=True)
