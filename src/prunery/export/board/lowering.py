"""From an int16 model's graph to a board's steps."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from prunery.export.board import channelwise, weighted
from prunery.export.board.activations import activation_of
from prunery.export.board.pairing import paired_order
from prunery.export.board.steps import (
    LOWEST_VALUE,
    Activation,
    Kind,
    Step,
    Tensor,
    UnfitError,
    Window,
)
from prunery.export.board.views import View, Wish, exponents_to_hold
from prunery.export.board.weighted import Filters
from prunery.export.frames.frames import takes_frames
from prunery_runtime.graph.checks import LOWEST
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.graph.record import Shape
from prunery_runtime.graph.tensors import RoundedTensor

# Sizes are 16 bits in the tables, and a mean's sum must fit 32.
_MOST_CHANNELS, _MOST_PIXELS = 65535, 65535
_OTHERWISE = "`export --format c --board none` runs any model."


def lower(model: ModelFile) -> list[Step]:
    """The first step takes the picture. The last gives the logits, in order and on one scale."""
    if not takes_frames(model):
        raise UnfitError(
            "A board takes pictures and gives class scores. This model records no normalisation, "
            f"or takes or gives something else. {_OTHERWISE}"
        )
    if model.ranges is None:
        raise UnfitError(
            f"A board runs only int16 models, which `prunery quantize` makes. {_OTHERWISE}"
        )
    return _Lowering(model).steps


def _to_logits(model: ModelFile) -> Graph:
    graph, last = model.graph, model.graph.nodes[-1]
    sigmoid = last.attrs.get("kind") == "sigmoid" and last.shape[0] == 1
    if sigmoid or (last.op == "softmax" and last.attrs["groups"] == 1):
        before = graph.blank()
        before.nodes = graph.nodes[: last.inputs[0] + 1]
        return before
    if model.ending != "logits":
        raise UnfitError("A board needs logits, or one softmax of them, at the model's end.")
    return graph


class _Lowering:
    """A method for each operation gives the node's view, and adds the steps that it needs."""

    def __init__(self, model: ModelFile) -> None:
        assert model.ranges and model.preprocess
        self.graph, self.ranges = _to_logits(model), model.ranges.exponents
        nodes = self.nodes = self.graph.nodes
        self.readers: dict[int, list[int]] = defaultdict(list)
        for number, node in enumerate(nodes):
            for source in node.inputs:
                self.readers[source].append(number)
        self.steps = [channelwise.picture(model.preprocess, nodes[0].shape)]
        self.views = {0: View.of(self.steps[0].out)}
        # The nodes whose steps have also done the activation that follows.
        self.activated: set[int] = set()
        for number, node in enumerate(nodes[1:], 1):
            try:
                self.views[number] = self._lowered(number, node)
            except UnfitError as lack:
                where = f" (in {node.name})" if node.name else ""
                raise UnfitError(
                    f"Boards have no kernel for {lack}{where}. They run convolutional nets, such "
                    f"as ResNets and MobileNets. {_OTHERWISE}"
                ) from None
        self._end_with(self.views[len(nodes) - 1])

    def _lowered(self, number: int, node: Node) -> View:
        views = [self.views[source] for source in node.inputs]
        if node.shape[0] > _MOST_CHANNELS and node.op not in ("flatten", "gather"):
            raise UnfitError(f"over {_MOST_CHANNELS:,} channels")
        if any(view.flat for view in views) and node.op not in ("conv", "gather", "affine"):
            raise UnfitError(f"{node.op} of a flattened picture")
        if not (rule := getattr(self, f"_op_{node.op}", None)):
            raise UnfitError(f"the operation {node.op}")
        return rule(number, node, *views)

    def _end_with(self, logits: View) -> None:
        last, every = self.steps[-1].out, np.arange(len(logits.index))
        in_order = logits.is_reordering and np.array_equal(logits.index, every)
        if not (in_order and logits.tensor is last and np.ptp(last.exponents) == 0):
            self._stored(logits, "logits", uniform=True)

    def _add(self, step: Step, order: np.ndarray | None = None) -> View:
        self.steps.append(step)
        return View.of(step.out, order)

    def _stored(self, view: View, name: str, uniform: bool = False) -> View:
        """The same values in a tensor of their own, in order."""
        if view.flat:
            raise UnfitError("this use of a flattened picture")
        wish = Wish(name, Activation(), view.exponents, np.arange(len(view.index)), uniform)
        shape = (len(view.index), *view.tensor.shape[1:])
        return self._add(channelwise.added(view, None, shape, wish))

    def _wish(self, number: int, exponents: np.ndarray, usual: np.ndarray | None = None) -> Wish:
        """For a step that can write its channels in any order, and do an activation."""
        node, activation = self.nodes[number], Activation()
        following = [self.nodes[reader] for reader in self.readers[number]]
        if node.op == "activation":
            activation = activation_of(node)
        elif [each.op for each in following] == ["activation"]:
            self.activated.add(number)
            activation, (number,) = activation_of(following[0]), self.readers[number]
        order = np.arange(node.shape[0]) if usual is None else usual
        convs = [self.nodes[n] for n in self.readers[number] if self._mixes_channels(n)]
        weights = [
            np.asarray(each.tensors["weight"]) for each in convs if each.attrs["groups"] == 1
        ]
        if weights and node.shape[1:] != (1, 1):
            reads = [each.swapaxes(0, 1).reshape(len(order), -1) != 0 for each in weights]
            order = paired_order(np.hstack(reads), order)
        name = node.name or node.attrs.get("kind", node.op)
        return Wish(name, activation, exponents, order, self._shares_a_scale(number))

    def _mixes_channels(self, number: int) -> bool:
        node = self.nodes[number]
        return node.op == "conv" and not (
            node.tensors["weight"].shape[1] == 1 < node.attrs["groups"]
        )

    def _shares_a_scale(self, number: int) -> bool:
        """Whether a convolution or the answer reads it, as it is or through what only chooses."""
        return number == len(self.nodes) - 1 or any(
            self._mixes_channels(reader)
            or (not self.nodes[reader].operation.has_own_range() and self._shares_a_scale(reader))
            for reader in self.readers[number]
        )

    def _op_conv(self, number: int, node: Node, view: View) -> View:
        weight, groups = node.tensors["weight"], node.attrs["groups"]
        assert isinstance(weight, RoundedTensor), "an int16 model is read with keep_sparse"
        filters, window = Filters.of(weight, node.tensors["bias"]), _window(node, weight.shape[2:])
        if not self._mixes_channels(number):
            view = view.chosen(np.repeat(np.arange(groups), node.shape[0] // groups))
            return self._depthwise(number, filters, view, window)
        if view.flat and (window != Window() or node.shape[1:] != (1, 1)):
            raise UnfitError("this use of a flattened picture")
        if not weighted.suits_a_convolution(view, any(node.attrs["padding"])):
            view = self._stored(view, node.name, uniform=True)
        wish, filters = self._wish(number, self.ranges[number]), filters.ungrouped(groups)
        return self._add(weighted.convolution(filters, view, window, node.shape, wish), wish.order)

    def _depthwise(self, number: int, filters: Filters, view: View, window: Window) -> View:
        node = self.nodes[number]
        if view.flat or not view.is_reordering:
            view = self._stored(view, node.name)
        wish = self._wish(number, self.ranges[number])._replace(order=np.argsort(view.index))
        step = weighted.depthwise(filters, view.tensor, window, node.shape, wish)
        return self._add(step, wish.order)

    def _op_affine(self, number: int, node: Node, view: View) -> View:
        view = view.scaled(node.tensors["scale"], node.tensors["shift"])
        return replace(view, exponents=self.ranges[number].astype(int))

    def _op_activation(self, number: int, node: Node, view: View) -> View:
        if node.inputs[0] in self.activated:
            return view
        return self._sum(number, view, None, view.exponents)

    def _sum(self, number: int, a: View, b: View | None, exponents: np.ndarray) -> View:
        # In the older operand's order, so that a residual stream can stay where it is.
        older = min((a, b or a), key=lambda view: [s.out for s in self.steps].index(view.tensor))
        wish = self._wish(number, exponents, _order_of(older))
        return self._add(channelwise.added(a, b, self.nodes[number].shape, wish), wish.order)

    def _op_binary(self, number: int, node: Node, a: View, b: View) -> View:
        if (kind := node.attrs["kind"]) not in ("add", "sub", "mul"):
            raise UnfitError(f"the operation {kind}")
        b = b.scaled(-1.0) if kind == "sub" else b
        a, b = (b, a) if a.tensor.is_pixel and not b.tensor.is_pixel else (a, b)
        if kind != "mul":
            return self._sum(number, a, b, self.ranges[number])
        a = a if a.only_chooses and a.live.all() else self._stored(a, kind)
        b = b if channelwise.suits_a_gate(b) else self._stored(b, kind)
        wish = self._wish(number, self.ranges[number], _order_of(a))
        return self._add(channelwise.multiplied(a, b, node.shape, wish), wish.order)

    def _op_gather(self, number: int, node: Node, *views: View) -> View:
        """Channels of several tensors are added up, each among the others' zeros."""
        index, parts = node.tensors["index"].astype(int), []
        for view in views:
            inside = (index >= 0) & (index < len(view.index))
            parts.append(view.chosen(np.where(inside, index, -1)))
            index = index - len(view.index)
        if len(parts) > 1 and any(view.flat for view in views):
            raise UnfitError("joining flattened pictures")
        whole, uniform = parts[0], self._shares_a_scale(number)
        for part in parts[1:]:
            exponents = np.where(part.live | (part.shift != 0), part.exponents, whole.exponents)
            wish = Wish("gather", Activation(), exponents, np.arange(len(index)), uniform)
            whole = self._add(channelwise.added(whole, part, node.shape, wish))
        return whole

    def _op_flatten(self, _number: int, _node: Node, view: View) -> View:
        if view.tensor.is_pixel:
            return view
        suits = weighted.suits_a_convolution(view, padded=False)
        return (view if suits else self._stored(view, "flatten", uniform=True)).flattened()

    def _op_constant(self, _number: int, node: Node) -> View:
        values = node.tensors["value"].reshape(node.shape[0], -1).astype(float)
        if np.ptp(values, 1).any():
            raise UnfitError("a stored map")
        zeros = self._add(channelwise.constant("constant", node.shape))
        view = zeros.chosen(np.full(len(values), -1)).scaled(1.0, values[:, 0])
        return replace(view, exponents=1 + exponents_to_hold(values[:, 0]))

    def _op_pool(self, number: int, node: Node, view: View) -> View:
        if node.attrs["kind"] == "avg" and any(node.attrs["padding"]):
            raise UnfitError("an average that leaves its padding out")
        return self._pooled(number, view, _window(node, node.attrs["kernel"]))

    def _op_resize(self, number: int, node: Node, view: View) -> View:
        (height, width), (_, rows, columns) = node.shape[1:], view.tensor.shape
        if (height, width) == (rows, columns):
            return view
        if node.attrs["kind"] not in ("avg", "max") or rows % height or columns % width:
            raise UnfitError(f"resizing from {rows}x{columns} to {height}x{width}")
        size = rows // height, columns // width
        return self._pooled(number, view, Window(size, size))

    def _pooled(self, number: int, view: View, window: Window) -> View:
        node, size = self.nodes[number], window.size
        if node.attrs["kind"] == "max":
            return self._largest(node.shape, view, window, LOWEST_VALUE)
        if size == view.tensor.shape[1:] and not any(node.attrs.get("padding", ())):
            return self._mean(number, view)
        shares = np.full((node.shape[0], 1, *size), 1 / (size[0] * size[1]), np.float32)
        filters = Filters.of(RoundedTensor.rounding(shares, 16), np.zeros(len(shares)))
        return self._depthwise(number, filters, view, window)

    def _mean(self, number: int, view: View) -> View:
        """Of the whole tensor, since the view holds for its means too."""
        source, own = view.tensor, self.ranges[number].astype(int)
        if source.height * source.shape[2] > _MOST_PIXELS:
            raise UnfitError(f"a mean of over {_MOST_PIXELS:,} pixels")
        exponents = source.exponents.copy()
        if view.only_chooses:
            # What nothing reads may saturate.
            exponents[:], exponents[view.index[view.live]] = own.min(), own[view.live]
        every = np.arange(len(exponents))
        wish = Wish("mean", Activation(), exponents, every, self._shares_a_scale(number))
        return replace(view, tensor=self._add(channelwise.averaged(source, wish)).tensor)

    def _op_sample(self, _number: int, node: Node, view: View) -> View:
        if node.attrs["fill"] not in (0, LOWEST):
            raise UnfitError(f"padding with {node.attrs['fill']:g}")
        axes = zip(("rows", "columns"), view.tensor.shape[1:], strict=True)
        down, across = (_stride_and_padding(node.tensors[name], size) for name, size in axes)
        window = Window(stride=(down[0], across[0]), before=(down[1], across[1]))
        return self._largest(node.shape, view, window, LOWEST_VALUE if node.attrs["fill"] else 0)

    def _largest(self, shape: Shape, view: View, window: Window, fill: int) -> View:
        view = view if view.only_chooses and view.live.all() else self._stored(view, "pool")
        out = Tensor((view.tensor.shape[0], *shape[1:]), view.tensor.exponents)
        self._add(Step(Kind.LARGEST, "pool", (view.tensor,), out, window=window, fill=fill))
        return replace(view, tensor=out)


def _order_of(view: View) -> np.ndarray | None:
    return np.argsort(view.index) if view.is_reordering else None


def _window(node: Node, size: tuple[int, ...]) -> Window:
    attrs = node.attrs
    pairs = size, attrs["stride"], attrs.get("dilation", (1, 1)), attrs["padding"]
    return Window._make((int(each[0]), int(each[1])) for each in pairs)


def _stride_and_padding(index: np.ndarray, size: int) -> tuple[int, int]:
    places = np.flatnonzero(index >= 0)
    if len(places):
        stride = int(index[places[1]] - index[places[0]]) if len(places) > 1 else size
        before = int(places[0] * stride - index[places[0]])
        even = np.arange(len(index)) * stride - before
        if stride > 0 and np.array_equal(index, np.where((even >= 0) & (even < size), even, -1)):
            return stride, before
    raise UnfitError("repeated or mirrored pixels")
