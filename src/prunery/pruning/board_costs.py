"""What a weight and a live output channel cost on a board: in time, in flash and in RAM.

These only guide a cut. The program that a board would run is then planned, and corrects them.
"""

from collections.abc import Iterable, Iterator, Mapping

from prunery.export.board.rates import RATES
from prunery.export.board.steps import DEPTHWISE_TILE, TILE, tiles
from prunery.pruning.costs import Costs, Price
from prunery.runs.boards import Board
from prunery_runtime.graph.graph import Graph, Node

# Where a third of the weights are left, so many share each entry of three bytes.
_WEIGHTS_AN_ENTRY = 1.3
_FLASH = {"pixel": Price(1.3, 7.0), "depthwise": Price(1.7, 16.0), "plane": Price(2.3, 9.0)}
# Instructions for a value's activation, and for its part in staging, sums and gates.
_BESIDE_A_VALUE = 8
# A weight takes no RAM, but a filter goes only with its last.
_RAM_A_WEIGHT = 1e-3


def board_costs(graph: Graph, layers: Iterable[str], board: Board) -> dict[str, Costs]:
    """By goal. `graph` is folded, and `layers` are those that may be pruned."""
    layers, rates = list(layers), RATES[board.core]
    convs = {node.name: n for n, node in enumerate(graph.nodes) if node.name in layers}
    forms = {name: _form(graph.nodes[number]) for name, number in convs.items()}

    def time(name: str) -> Price:
        _, height, width = graph.nodes[convs[name]].shape
        if forms[name] == "pixel":
            weight, channel = rates["gapped"], rates["output"]
        elif forms[name] == "depthwise":
            passes = height * tiles(width, DEPTHWISE_TILE) / 2
            weight, channel = passes * rates["tap"], passes * rates["pair_tile"]
        else:
            passes = tiles(height * width, TILE)
            weight = passes * (rates["entry"] / _WEIGHTS_AN_ENTRY + rates["weight"])
            channel = passes * rates["tile"]
        channel += height * width * (rates["finished"] + _BESIDE_A_VALUE)
        return Price(board.milliseconds(weight), board.milliseconds(channel))

    held = {name: _bytes_a_channel(graph, number) for name, number in convs.items()}
    sizes = {name: each * graph.nodes[convs[name]].shape[0] for name, each in held.items()}
    # Only the largest tensors are likely to be held at the peak.
    ram = {
        n: Price(_RAM_A_WEIGHT, each * sizes[n] / max(sizes.values())) for n, each in held.items()
    }
    # One instruction takes two channels' weights, so they are best kept or cut together.
    paired = tuple(
        name
        for name, form in forms.items()
        if form == "plane" and not rates["weight"] > rates["entry"] / 10
        if graph.nodes[convs[name]].tensors["weight"].shape[1] % 2 == 0
    )
    prices = {"speed": {name: time(name) for name in convs}, "ram": ram}
    prices["flash"] = prices["size"] = {name: _FLASH[form] for name, form in forms.items()}
    return {goal: Costs(0.0, _for_all(layers, each), paired) for goal, each in prices.items()}


def _form(conv: Node) -> str:
    if conv.shape[1:] == (1, 1):
        return "pixel"
    return "depthwise" if conv.tensors["weight"].shape[1] == 1 < conv.attrs["groups"] else "plane"


def _bytes_a_channel(graph: Graph, number: int) -> float:
    """A whole plane of bytes before a gate, and otherwise the rows under the tallest window."""
    _, height, width = graph.nodes[number].shape
    readers = list(_readers(graph, number))
    if any(each.attrs.get("kind") == "mul" for each in readers):
        return height * width
    windows = [each.tensors["weight"].shape[2] for each in readers if each.op == "conv"]
    return 2 * width * min(height, max(windows, default=1))


def _readers(graph: Graph, number: int) -> Iterator[Node]:
    for reader, node in enumerate(graph.nodes[number + 1 :], number + 1):
        if number in node.inputs:
            yield from _readers(graph, reader) if node.op == "activation" else (node,)


def _for_all(layers: list[str], prices: Mapping[str, Price]) -> dict[str, Price]:
    """A layer whose weight another one applies has no node of its own name."""
    usual = sorted(prices.values())[len(prices) // 2]
    return {name: prices.get(name, usual) for name in layers}
