"""One record for each operation. A value is (channels, height, width) for each image.

Every node is checked here, whether it comes from torch or from an untrusted file, so nothing
downstream checks again.
"""

import math
from collections.abc import Sequence

import numpy as np

from prunery_runtime.graph import checks
from prunery_runtime.graph.checks import LOWEST, Fields, floats, groups_of, kind_among, require
from prunery_runtime.graph.functions import ACTIVATIONS, BINARY
from prunery_runtime.graph.record import Channels, Channelwise, Constants, Links, Operation, Shape


class Input(Operation):
    fields, pins = "shape", "it meets the image"

    def shape(self) -> Sequence[int]:
        return checks.whole_numbers(self.attrs["shape"], 3, 1, checks.MAX_CHANNELS, "the shape")


class Constant(Operation):
    fields, pins = "value", "it meets a stored map"

    def shape(self) -> Sequence[int]:
        return floats(self.tensors["value"], None, None, None)

    def reads(self, wanted: Channels) -> tuple[Channels, ...]:
        return (wanted,)

    def narrowed(self, kept: Channels) -> tuple[Fields, Fields]:
        return {}, {"value": self.tensors["value"][kept]}


class Conv(Operation):
    """Padding is top, left, bottom, right. A linear layer is a 1x1 convolution."""

    fields = "stride padding dilation groups weight bias"

    def shape(self, x: Shape) -> Sequence[int]:
        groups = groups_of(self.attrs, x[0])
        outputs, _, *kernel = floats(self.tensors["weight"], None, x[0] // groups, None, None)
        groups_of(self.attrs, outputs)
        floats(self.tensors["bias"], outputs)
        return outputs, *checks.window_size(self.attrs, x[1:], kernel, self.attrs["dilation"])

    def macs(self, _x: Shape) -> int:
        return math.prod(self.tensors["weight"].shape)

    def constants(self, _x: Constants) -> Constants:
        varies = self.tensors["weight"].any((1, 2, 3))
        return np.where(varies, np.nan, self.tensors["bias"].astype(float))

    def links(self, own: Channels, x: Channels) -> Links:
        """Many narrow groups, depthwise above all, go whole; a few wide ones each get narrower."""
        groups = self.attrs["groups"]
        whole = groups > 1 and groups >= min(len(x) // groups, 6)
        return _linked_by_group(groups, own, x) if whole else []

    def reads(self, wanted: Channels, _width: int) -> tuple[Channels, ...]:
        """Equally many in each group."""
        reads, groups = self.tensors["weight"].any((2, 3)), self.attrs["groups"]
        if groups == 1:
            return wanted, np.flatnonzero(reads[wanted].any(0))
        rows = np.isin(np.arange(len(reads)), wanted).reshape(groups, -1)
        alive = np.count_nonzero(rows, axis=1) > 0
        rows = _levelled(rows, alive)
        columns = (reads.reshape(groups, -1, reads.shape[1]) & rows[:, :, None]).any(1)
        return np.flatnonzero(rows), np.flatnonzero(_levelled(columns, alive))

    def narrowed(self, kept: Channels, columns: Channels) -> tuple[Fields, Fields]:
        weight, bias = self.tensors["weight"][kept], self.tensors["bias"][kept]
        groups = len(np.unique(columns // weight.shape[1]))
        within = columns.reshape(groups, 1, -1, 1, 1) % weight.shape[1]
        weight = np.take_along_axis(weight.reshape(groups, -1, *weight.shape[1:]), within, 2)
        weight = np.ascontiguousarray(weight.reshape(len(kept), *weight.shape[2:]))
        return {**self.attrs, "groups": groups}, {"weight": weight, "bias": bias}


def _linked_by_group(groups: int, own: Channels, *inputs: Channels) -> Links:
    leaders = own[:: len(own) // groups]
    return [(each, np.repeat(leaders, len(each) // groups)) for each in (own, *inputs)]


def _levelled(chosen: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """Choose more in each living group, until it has as many as the fullest."""
    short = max(1, chosen.sum(1).max()) - chosen.sum(1, keepdims=True)
    return (chosen | (np.cumsum(~chosen, 1) <= short)) & alive[:, None]


class Affine(Channelwise):
    fields = "scale shift"

    def shape(self, x: Shape) -> Shape:
        floats(self.tensors["scale"], x[0])
        floats(self.tensors["shift"], x[0])
        return x

    def constants(self, x: Constants) -> Constants:
        scale = self.tensors["scale"]
        return np.where(scale == 0, 0, x * scale) + self.tensors["shift"]

    def narrowed(self, kept: Channels, _x: Channels) -> tuple[Fields, Fields]:
        return {}, {name: tensor[kept] for name, tensor in self.tensors.items()}


class Activation(Channelwise):
    fields = "kind parameters"

    def shape(self, x: Shape) -> Shape:
        count, _ = ACTIVATIONS[kind_among(self.attrs, ACTIVATIONS)]
        parameters = self.attrs["parameters"]
        require(isinstance(parameters, list | tuple) and len(parameters) == count, "bad parameters")
        for parameter in parameters:
            checks.finite(parameter, "a parameter")
        return x

    def has_own_range(self) -> bool:
        return self.attrs["kind"] != "relu"

    def constants(self, x: Constants) -> Constants:
        return ACTIVATIONS[self.attrs["kind"]][1](x, *self.attrs["parameters"])


class Binary(Channelwise):
    """An operand of one pixel serves every pixel of the other."""

    fields = "kind"

    def shape(self, a: Shape, b: Shape) -> Shape:
        kind_among(self.attrs, BINARY)
        fit = a[0] == b[0] and (a == b or (1, 1) in (a[1:], b[1:]))
        require(fit, "its operands differ in shape")
        return max(a, b)

    def constants(self, a: Constants, b: Constants) -> Constants:
        kind = self.attrs["kind"]
        return np.where((kind == "mul") & ((a == 0) | (b == 0)), 0, BINARY[kind](a, b))


class Pool(Channelwise):
    """`max` and `avg` ignore padding; `avg_padded` counts it as zeros."""

    fields = "kind kernel stride padding"

    def shape(self, x: Shape) -> Sequence[int]:
        kind_among(self.attrs, ("max", "avg", "avg_padded"))
        kernel, padding = self.attrs["kernel"], self.attrs["padding"]
        size = checks.window_size(self.attrs, x[1:], kernel, (1, 1))
        inside = all(pad < kernel[side % 2] for side, pad in enumerate(padding))
        require(inside, "a window lies wholly in the padding")
        return x[0], *size

    def has_own_range(self) -> bool:
        return self.attrs["kind"] != "max"

    def constants(self, x: Constants) -> Constants:
        fades = self.attrs["kind"] == "avg_padded" and any(self.attrs["padding"])
        return np.where(x == 0, 0, np.nan) if fades else x


class Resize(Channelwise):
    """`avg` and `max` are adaptive pooling."""

    fields = "kind size"

    def shape(self, x: Shape) -> Sequence[int]:
        kind_among(self.attrs, ("avg", "max", "bilinear", "bilinear_corners"))
        return x[0], *checks.whole_numbers(self.attrs["size"], 2, 1, checks.MAX_SIDE, "the size")

    def has_own_range(self) -> bool:
        return self.attrs["kind"] != "max"


class Sample(Channelwise):
    """Rows and columns by index; -1 gives `fill`."""

    fields = "fill rows columns"

    def shape(self, x: Shape) -> Shape:
        checks.finite(self.attrs["fill"], "the fill")
        rows, columns = self.tensors["rows"], self.tensors["columns"]
        return x[0], checks.indices(rows, x[1]), checks.indices(columns, x[2])

    def has_own_range(self) -> bool:
        return self.attrs["fill"] not in (0, LOWEST)

    def constants(self, x: Constants) -> Constants:
        fills = min(index.min() for index in self.tensors.values()) < 0
        return np.where(x == self.attrs["fill"], x, np.nan) if fills else x


class Gather(Operation):
    """Channels of the concatenated inputs, by index; -1 is a channel of zeros."""

    fields = "index"

    def shape(self, first: Shape, *others: Shape) -> Sequence[int]:
        require(all(other[1:] == first[1:] for other in others), "its inputs differ in size")
        channels = first[0] + sum(other[0] for other in others)
        return checks.indices(self.tensors["index"], channels), *first[1:]

    def has_own_range(self) -> bool:
        return False

    def constants(self, *inputs: Constants) -> Constants:
        return np.concatenate([*inputs, [0]])[self.tensors["index"]]

    def links(self, own: Channels, *inputs: Channels) -> Links:
        sources = np.concatenate([*inputs, [-1]])[self.tensors["index"]]
        return [(own, np.where(sources < 0, own, sources))]

    def reads(self, wanted: Channels, *widths: int) -> tuple[Channels, ...]:
        read = np.isin(np.arange(sum(widths)), self.tensors["index"][wanted])
        return wanted, *map(np.flatnonzero, np.split(read, np.cumsum(widths)[:-1]))


class Flatten(Operation):
    def shape(self, x: Shape) -> Shape:
        return math.prod(x), 1, 1

    def has_own_range(self) -> bool:
        return False

    def constants(self, x: Constants) -> Constants:
        return np.repeat(x, self.channels // len(x))

    def links(self, own: Channels, x: Channels) -> Links:
        return _linked_by_group(len(x), own, x)

    def reads(self, wanted: Channels, width: int) -> tuple[Channels, ...]:
        return _whole_groups(width, wanted, self.channels, width)


def _whole_groups(groups: int, wanted: Channels, *widths: int) -> tuple[Channels, ...]:
    """For each width, all the channels of the groups in which the first has a wanted one."""
    alive = np.unique(wanted // (widths[0] // groups))
    return tuple(np.arange(width).reshape(groups, -1)[alive].ravel() for width in widths)


class Norm(Operation):
    """Standardise the channels of each pixel (`layer`), or each group over all pixels."""

    fields, pins = "kind groups eps", "a LayerNorm or GroupNorm reads all of its channels"

    def shape(self, x: Shape) -> Shape:
        kind, groups = kind_among(self.attrs, ("layer", "group")), groups_of(self.attrs, x[0])
        require(kind == "group" or groups == 1, "a layer norm has one group")
        checks.finite(self.attrs["eps"], "eps")
        return x


class Softmax(Operation):
    """Within each group of neighbouring channels."""

    fields, pins = "kind groups", "a softmax reads all of its channels"

    def shape(self, x: Shape) -> Shape:
        kind_among(self.attrs, ("plain", "log"))
        groups_of(self.attrs, x[0])
        return x


class ChannelConv(Operation):
    """One zero-padded 1-D filter run along the channels of a single pixel."""

    fields, pins = "weight", "a filter runs along its channels"

    def shape(self, x: Shape) -> Shape:
        (length,) = floats(self.tensors["weight"], None)
        fits = length % 2 and length <= checks.MAX_REACH and x[1:] == (1, 1)
        require(fits, "its filter does not fit")
        return x

    def macs(self, x: Shape) -> int:
        return len(self.tensors["weight"]) * x[0]


class Regrid(Channelwise):
    """The same pixels in row-major order, in rows of another length."""

    fields = "size"

    def shape(self, x: Shape) -> Sequence[int]:
        size = checks.whole_numbers(self.attrs["size"], 2, 1, checks.MAX_SIDE, "the size")
        require(math.prod(size) == math.prod(x[1:]), "it changes the number of pixels")
        return x[0], *size

    def has_own_range(self) -> bool:
        return False


class Attention(Operation):
    """Every pixel attends to every pixel. Each head owns one equal run of the channels."""

    fields = "heads scale"

    def shape(self, query: Shape, key: Shape, value: Shape) -> Shape:
        require(query == key and query[1:] == value[1:], "its inputs differ in shape")
        most = checks.MAX_SIDE
        require(math.prod(value[1:]) <= most, f"it attends over more than {most:,} tokens")
        groups_of(self.attrs, query[0], "heads")
        groups_of(self.attrs, value[0], "heads")
        checks.finite(self.attrs["scale"], "the scale")
        return value

    def macs(self, query: Shape, _key: Shape, value: Shape) -> int:
        return math.prod(query) + math.prod(value)

    def constants(self, _query: Constants, _key: Constants, value: Constants) -> Constants:
        return value

    def links(self, own: Channels, *inputs: Channels) -> Links:
        return _linked_by_group(self.attrs["heads"], own, *inputs)

    def reads(self, wanted: Channels, *widths: int) -> tuple[Channels, ...]:
        return _whole_groups(self.attrs["heads"], wanted, self.channels, *widths)

    def narrowed(self, kept: Channels, *_reads: Channels) -> tuple[Fields, Fields]:
        return {**self.attrs, "heads": self.attrs["heads"] * len(kept) // self.channels}, {}


OPERATIONS: dict[str, type[Operation]] = {
    "input": Input,
    "constant": Constant,
    "conv": Conv,
    "affine": Affine,
    "activation": Activation,
    "binary": Binary,
    "pool": Pool,
    "resize": Resize,
    "sample": Sample,
    "gather": Gather,
    "flatten": Flatten,
    "norm": Norm,
    "softmax": Softmax,
    "channel_conv": ChannelConv,
    "regrid": Regrid,
    "attention": Attention,
}


def output_shape(op: str, attrs: Fields, tensors: Fields, inputs: Sequence[Shape]) -> Shape:
    require(op in OPERATIONS, "the operation is unknown")
    record = OPERATIONS[op](attrs, tensors, 0)
    try:
        channels, height, width = record.shape(*inputs)
    except KeyError as error:
        raise checks.GraphError(f"it lacks {error}") from None
    except TypeError:
        raise checks.GraphError("it has the wrong number or kind of inputs") from None
    require(sorted([*attrs, *tensors]) == sorted(record.fields.split()), "it has unknown fields")
    checks.whole_numbers([channels], 1, 1, checks.MAX_CHANNELS, "the channels")
    checks.whole_numbers([height, width], 2, 1, checks.MAX_SIDE, "the height and width")
    most = checks.MAX_ELEMENTS
    require(channels * height * width <= most, f"it has over {most:,} values")
    return channels, height, width
