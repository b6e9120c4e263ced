"""Which nodes run in int16, and what a stored 1 stands for in each of their planes."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from prunery_runtime.engine.kernels.activation import GATES
from prunery_runtime.engine.lowering.density import is_linear, takes_dot_products
from prunery_runtime.engine.lowering.geometry import FLOAT32, INT16
from prunery_runtime.engine.lowering.matrices import SparseMatrix, WindowMatrix
from prunery_runtime.engine.lowering.steps import (
    UNKNOWN,
    ZERO,
    Elementwise,
    Lowered,
    Regrid,
    Resample,
    Step,
    Strided,
    Sums,
)
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.ranges import GREATEST_EXPONENT, LEAST_EXPONENT, Ranges
from prunery_runtime.graph.tensors import SparseTensor

_LARGEST = 32767
# A weight must be below 1, from its input's range to its output's. The output gives up this many
# bits for that, unless its scale is another plane's. A depthwise layer's gives up any number.
_MOST_BITS_WIDENED = 2
# A sum is made apart from a residual stream whose range is this many bits wider than its own, if
# its rows are so long that one more step hardly shows.
_BITS_APART, _TERMS_APART = 1.5, 48


def is_sum(graph: Graph, node: Node) -> bool:
    """Whether it is an add of planes of one size."""
    return node.attrs.get("kind") == "add" and len({graph.nodes[n].shape for n in node.inputs}) == 1


def is_mean(node: Node) -> bool:
    return node.op == "resize" and node.attrs["kind"] == "avg" and node.shape[1:] == (1, 1)


def _stays_float(node: Node) -> bool:
    fills = node.op == "sample" and node.attrs["fill"] != 0
    return fills or is_mean(node) or node.op in ("input", "constant", "attention")


def fused_activations(graph: Graph) -> set[int]:
    """Those, other than clips, that their convolution's kernel computes."""
    uses = graph.uses()

    def fuses(node: Node, source: Node) -> bool:
        kind = node.attrs["kind"]
        plain = is_linear(source) and kind != "relu" and not node.attrs["parameters"]
        return source.op == "conv" and uses[node.inputs[0]] == 1 and (kind in GATES or plain)

    return {
        number
        for number, node in enumerate(graph.nodes)
        if node.op == "activation" and fuses(node, graph.nodes[node.inputs[0]])
    }


def _follows_its_inputs(graph: Graph, node: Node) -> bool:
    """The others compute in float32, and read and write either type."""
    if node.op in ("activation", "binary"):
        return node.attrs["kind"] in ("relu", "clip") or is_sum(graph, node)
    return node.op not in ("norm", "softmax") and not _stays_float(node)


def choose_numbers(graph: Graph, ranges: Ranges | None, fused: set[int]) -> list[np.dtype]:
    """A value that was computed in float32 stays so, unless it leads to an int16 convolution."""
    if ranges is None:
        return [FLOAT32] * len(graph.nodes)
    nodes = list(enumerate(graph.nodes))
    follows = [number in fused or _follows_its_inputs(graph, node) for number, node in nodes]
    in_float32 = ranges.in_float32 | {number for number, node in nodes if is_linear(node)}
    wanted: set[int] = set()
    for number, node in reversed(nodes):
        passes_on = number in wanted and follows[number]
        if number not in in_float32 if node.op == "conv" else passes_on:
            wanted.update(node.inputs)
    integer: list[bool] = []
    for number, node in nodes:
        if node.op == "conv":
            integer.append(number not in in_float32)
        elif follows[number]:
            integer.append(any(integer[source] for source in node.inputs))
        else:
            integer.append(number in wanted and not _stays_float(node))
    return [INT16 if each else FLOAT32 for each in integer]


def stream_exponents(graph: Graph, exponents: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """For each convolution that adds straight into a residual stream, that stream's widest range.
    Every product is rounded to it."""
    links = [
        (number, source)
        for number, node in enumerate(graph.nodes)
        if is_sum(graph, node) or node.attrs.get("kind") == "relu"
        for source in node.inputs
    ]
    widest = dict(exponents)
    for to, other in (*links, *(link[::-1] for link in reversed(links))):
        widest[to] = np.maximum(widest.get(to, UNKNOWN), widest.get(other, UNKNOWN))
    return {
        source: widest[source]
        for number, source in links
        if graph.nodes[source].op == "conv" and graph.nodes[number].op == "binary"
    }


def summed_apart(graph: Graph, exponents: Mapping[int, np.ndarray]) -> set[int]:
    """A transformer's stream grows so wide that its first layers' products would round to 0."""
    return {
        number
        for number, stream in stream_exponents(graph, exponents).items()
        if stream.mean() - exponents[number].mean() >= _BITS_APART
        and not takes_dot_products(graph.nodes[number])
        and len(SparseTensor.of(graph.nodes[number].tensors["weight"]).values)
        >= _TERMS_APART * len(stream)
    }


def with_scales(
    lowered: Lowered, wanted: list[tuple[np.ndarray, np.ndarray]], spend: Callable[[int], None]
) -> Lowered:
    """`wanted` pairs planes with their exponents. Weights in int16 become fractions of 2^15.

    A plane that takes another's values as they are shares its scale, as along a residual stream.
    """
    exponents, root = np.full(lowered.plane_count, UNKNOWN), np.arange(lowered.plane_count)
    integer = np.zeros(lowered.plane_count, bool)
    for planes, own in wanted:
        np.maximum.at(exponents, planes, own)
    for step in lowered.steps:
        integer[step.out] = step.geometry.number == INT16
        if isinstance(step, Sums):
            # A sum starts from its bias, and must not saturate there.
            bias = np.where(step.bias == 0, UNKNOWN, np.frexp(step.bias)[1] + 1)
            exponents[step.out] = np.maximum.reduce([exponents[step.out], step.exponents, bias])
        if (taken := _taken_as_it_is(step)) is not None:
            root[step.out] = np.where(taken == ZERO, step.out, root[taken])
    np.maximum.at(exponents, root, exponents.copy())
    exponents = exponents.clip(LEAST_EXPONENT, GREATEST_EXPONENT).astype(np.int32)
    for number, step in enumerate(lowered.steps):
        if not isinstance(step, Sums) or step.geometry.number != INT16:
            continue
        into, out = (np.exp2(exponents[root[p]], dtype=np.float32) for p in (step.planes, step.out))
        matrix = step.matrix
        if isinstance(matrix, SparseMatrix):
            values = matrix.values * into.take(matrix.columns) * (32768 / out).take(matrix.rows)
            matrix, own = replace(matrix, values=values), root[step.out] == step.out
            widened = np.minimum(_excess_bits(matrix), _MOST_BITS_WIDENED * own)
            exponents[step.out] += widened
            matrix = _in_parts(matrix, widened, spend)
        elif isinstance(matrix, WindowMatrix):
            values = matrix.values * into[matrix.columns] * (32768 / out)[:, None]
            widened = _halvings(values).max(1)
            exponents[step.out] += widened
            matrix = replace(matrix, values=np.ldexp(values, -widened[:, None]))
        lowered.steps[number] = replace(step, matrix=matrix)
    scales = np.where(integer, np.exp2(exponents[root] - 15.0), 1)
    return replace(lowered, scales=scales.astype(np.float32))


def _taken_as_it_is(step: Step) -> np.ndarray | None:
    if isinstance(step, Sums):
        return step.residual
    if isinstance(step, Elementwise) and step.kind == "copy":
        return step.operands[0]
    return step.source if isinstance(step, Strided | Resample | Regrid) else None


def _halvings(values: np.ndarray) -> np.ndarray:
    return np.frexp(np.abs(values).clip(max=2**45) / _LARGEST)[1].clip(0)


def _excess_bits(matrix: SparseMatrix) -> np.ndarray:
    """By how many bits each row's largest weight is too large."""
    over, bits = np.flatnonzero(np.abs(matrix.values) > _LARGEST), np.zeros(matrix.height, np.int32)
    np.maximum.at(bits, matrix.rows[over], _halvings(matrix.values[over]))
    return bits


def _in_parts(
    matrix: SparseMatrix, widened: np.ndarray, spend: Callable[[int], None]
) -> SparseMatrix:
    """A weight that is still 1 or more is applied in 2, 4, 8... equal parts."""
    values = matrix.values * np.exp2(-widened, dtype=np.float32).take(matrix.rows)
    over = np.flatnonzero(np.abs(values) > _LARGEST)
    if not len(over):
        return replace(matrix, values=values)
    parts = np.ones(len(values), np.int64)
    parts[over] <<= _halvings(values[over])
    spend(int(parts[over].sum()) - len(over))
    values[over] /= parts[over]
    return SparseMatrix(
        matrix.height, *(a.repeat(parts) for a in (matrix.rows, matrix.columns, values))
    )
