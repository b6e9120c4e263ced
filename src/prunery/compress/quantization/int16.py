"""Rounding weights and choosing ranges, with more precision for layers that change the answers."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from prunery.compress.quantization.agreement import (
    Agreement,
    FloatReference,
    QuantizationError,
    Samples,
    Tolerances,
    growing_counts,
)
from prunery.compress.quantization.byte_inputs import dot_layers, ranked_by_noise
from prunery.compress.quantization.calibrate import Calibration, calibrate, sensitivities
from prunery.compress.quantization.headroom import with_headroom
from prunery_runtime.engine.engine import Engine
from prunery_runtime.engine.lowering.density import is_linear
from prunery_runtime.engine.lowering.integers import stream_exponents, summed_apart
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.graph.ranges import GREATEST_EXPONENT, LEAST_EXPONENT, Ranges
from prunery_runtime.graph.tensors import RoundedTensor

TOLERANCES = Tolerances(lost=0.2, changed=3, mean_move=1.5, largest_move=25, logit_error=0.25)
# A range is at least this many times the channel's peak, and up to twice that: a power of two.
_HEADROOM = 3
# A channel that calibration hardly woke may wake later.
_NARROWEST_SHARE_OF_A_LAYER = 1 / 64
_BIAS_BITS = 12


@dataclass(frozen=True)
class Quantized:
    """The lists name the layers whose weights have 16 bits, not 8, and those that compute in
    float32. Accuracies are in percent. `float_outputs` are those for the validation images."""

    model: ModelFile
    agreement: Agreement
    float_accuracy: float
    float_outputs: np.ndarray
    weights_16bit: list[str]
    in_float32: list[str]


def quantize(model: ModelFile, samples: Samples) -> Quantized:
    """Gives layers more precision, the noisiest first, until the model answers as in float32.
    Dense layers then take 8-bit inputs, where it still does.

    Images that are not real cannot show where 8-bit weights would do, so then all have 16.
    """
    graph, threads = model.graph, torch.get_num_threads()
    seen = with_headroom(model, calibrate(graph, samples.calibration()), samples.real)
    reference = FloatReference(model, Engine(model, threads), samples, TOLERANCES)
    for layers in _ever_more_precise(graph, seen, all_16bit=not samples.real):
        candidate = to_int16(model, seen, *layers)
        agreement = reference.judge(Engine(candidate, threads))
        if not agreement.fault:
            if samples.real and dot_layers(candidate):
                for faster in _with_byte_inputs(candidate, graph, seen, layers[0]):
                    if not (found := reference.judge(Engine(faster, threads))).fault:
                        candidate, agreement = faster, found
                        break
            names = (layer_names(graph, each) for each in layers)
            return Quantized(candidate, agreement, reference.accuracy, reference.outputs, *names)
    raise QuantizationError(
        "int16 does not suit this model. Even with 16-bit weights and float32 sums in every "
        f"layer, {agreement.fault}. No int16 model was written: keep it in float32."
    )


def to_int16(
    model: ModelFile,
    seen: Calibration,
    weights_16bit: Collection[int] = (),
    in_float32: Collection[int] = (),
) -> ModelFile:
    """Unchecked. Convolutions get 8-bit weights, but for those numbered in `weights_16bit`."""
    graph = model.graph.blank()
    for number, node in enumerate(model.graph.nodes[1:], 1):
        bits = 16 if number in weights_16bit else 8
        graph.nodes.append(_rounded(node, bits, seen) if node.op == "conv" else node)
    return replace(
        model, graph=graph, ranges=Ranges(_exponents(model.graph, seen), frozenset(in_float32))
    )


def layer_names(graph: Graph, numbers: Iterable[int]) -> list[str]:
    return [graph.nodes[number].name or f"node {number}" for number in sorted(numbers)]


def weight_noise(conv: Node, seen: Calibration) -> np.ndarray:
    """The variance that 8-bit weights add to each filter's output."""
    weight = np.asarray(conv.tensors["weight"])
    errors = np.square(weight - np.asarray(RoundedTensor.rounding(weight, 8)))
    return _terms(conv, errors.sum((2, 3)), seen.mean_square[conv.inputs[0]]).sum(1)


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


def _ever_more_precise(
    graph: Graph, seen: Calibration, all_16bit: bool
) -> Iterator[tuple[set[int], set[int]]]:
    """The layers to give 16-bit weights, and those to compute in float32."""
    start = {number for number, node in enumerate(graph.nodes) if all_16bit and node.op == "conv"}
    yield start, set()
    remedies = [(n, kind) for n, kind in _remedies(graph, seen) if kind or not all_16bit]
    for count in growing_counts(len(remedies)):
        more_bits, floats = ({n for n, kind in remedies[:count] if kind == k} for k in (0, 1))
        yield start | more_bits, floats


def _with_byte_inputs(
    model: ModelFile, graph: Graph, seen: Calibration, weights_16bit: set[int]
) -> Iterator[ModelFile]:
    """8-bit inputs may add as much noise as 8-bit weights do; or failing that, a quarter."""
    assert model.ranges is not None
    felt = sensitivities(graph, seen.images)
    convs = {n for n, node in enumerate(graph.nodes) if node.op == "conv"} - weights_16bit
    of_weights = sum(float(felt[n] @ weight_noise(graph.nodes[n], seen)) for n in convs)
    order, noises = ranked_by_noise(graph, dot_layers(model), seen.images, felt)
    counts = {int(np.searchsorted(noises, share * of_weights)) for share in (1, 1 / 4)}
    for count in sorted(counts - {0}, reverse=True):
        yield replace(model, ranges=replace(model.ranges, byte_inputs=frozenset(order[:count])))


def _step_noise(exponents: np.ndarray) -> np.ndarray:
    return np.exp2(2 * (exponents - 15.0)) / 12


def _remedies(graph: Graph, seen: Calibration) -> list[tuple[int, bool]]:
    """Each convolution, for 16-bit weights (False) and for float32 (True), in order of the noise
    that the remedy takes from the output for what it costs: a share of the file, or of the work."""
    exponents, felt = _exponents(graph, seen), sensitivities(graph, seen.images)
    apart = summed_apart(graph, exponents)
    exponents |= {n: e for n, e in stream_exponents(graph, exponents).items() if n not in apart}
    convs = [number for number, node in enumerate(graph.nodes) if node.op == "conv"]
    noises, costs = np.zeros((2, len(convs), 2))
    for row, number in enumerate(convs):
        conv = graph.nodes[number]
        terms = np.count_nonzero(np.asarray(conv.tensors["weight"]), axis=(1, 2, 3))
        of_rounding = felt[number] @ (terms * _step_noise(exponents[number]))
        if (source := conv.inputs[0]) in exponents:
            of_rounding += felt[source] @ _step_noise(exponents[source])
        noises[row] = felt[number] @ weight_noise(conv, seen), of_rounding * (not is_linear(conv))
        costs[row] = (1 + terms.sum()) * np.array([1, conv.shape[1] * conv.shape[2]])
    order = np.argsort(-noises / np.sqrt(costs / costs.sum(0)), axis=None, kind="stable")
    return [(convs[each // 2], bool(each % 2)) for each in order]
