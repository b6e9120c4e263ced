"""Rules for the ONNX operations that only move values about."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.onnx.call import Call, Layer, Rule
from prunery.importers.onnx.module import Operation, Stored

_FLOAT_TYPES = ("FLOAT", "FLOAT16", "DOUBLE")


def _reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(len(x), *shape)


def _reshape(call: Call) -> list[Layer]:
    call.stored(1)
    call.pass_over("axis", "axes", "allowzero")
    return [Layer(Operation(_reshaped, _for_one_image(call)))]


def _for_one_image(call: Call) -> list[int]:
    """The result's shape, with a fixed batch taken out of the axis that it went into."""
    shape, batch = list(call.result), call.network.batch
    whole = call.network.shapes[call.computed[0]]
    if whole == call.shape:
        return shape
    held = next(axis for axis, side in enumerate(whole) if side != call.shape[axis])
    start, end = math.prod(whole[:held]), math.prod(whole[: held + 1])
    axes = [
        axis
        for axis, side in enumerate(shape)
        if side % batch == 0 and math.prod(shape[:axis]) < end
        if math.prod(shape[: axis + 1]) > start
    ]
    if not axes:
        call.refuse(f"mixes the {batch} images of its fixed batch")
    shape[min(axes, key=lambda axis: shape[axis] != batch)] //= batch
    return shape


def _transpose(call: Call) -> list[Layer]:
    order = call.take("perm", range(len(call.shape))[::-1])
    return [Layer(Operation(torch.permute, (0, *map(call.axis, order))))]


def _joined(axis: int, *parts: Tensor) -> Tensor:
    images = max(map(len, parts))
    whole = [each.expand(images, *each.shape[1:]) for each in parts]
    if axis == 1:
        return torch.cat(whole, 1)
    # With four axes, channels-last images stay so.
    return torch.cat([x.flatten(0, 1) for x in whole], axis - 1).unflatten(0, (images, -1))


def _concat(call: Call) -> list[Layer]:
    parts = [call.operand(place, trains=True) for place in range(len(call.node.inputs))]
    return [Layer(Operation(_joined, call.axis(call.take("axis")), *parts))]


def _split(call: Call) -> list[Layer]:
    axis = call.axis(call.take("axis", 0))
    call.stored(1)
    call.pass_over("split", "num_outputs")
    lengths = [call.network.shapes[name][axis - 1] for name in call.node.outputs]
    if sum(lengths) != call.shape[axis - 1]:
        call.refuse("parts the images of its fixed batch")
    return [Layer(Operation(torch.split, lengths, axis))]


def picking(axis: int, index: np.ndarray) -> Layer:
    """Along one of our axes, the elements with these numbers."""
    stored = Stored(torch.from_numpy(index.astype(np.int64)))
    return Layer(Operation(_picked, axis, stored), suffix=f"_axis{axis - 1}")


def _picked(x: Tensor, axis: int, index: Tensor) -> Tensor:
    picked = x.index_select(axis, index.flatten())
    return picked.reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def _gather(call: Call) -> list[Layer]:
    axis, index = call.axis(call.take("axis", 0)), np.array(call.take("indices", place=1))
    if index.ndim == 0:
        return [Layer(Operation(torch.select, axis, int(index)))]
    return [picking(axis, index % call.shape[axis - 1])]


def _slice(call: Call) -> list[Layer]:
    starts, ends = call.take("starts", place=1), call.take("ends", place=2)
    axes = map(call.axis, call.take("axes", range(len(starts)), place=3))
    steps = call.take("steps", [1] * len(starts), place=4)
    cuts, backwards = [slice(None)] * (len(call.shape) + 1), []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        side = call.shape[axis - 1]
        if step > 0:
            cuts[axis] = slice(*slice(start, end, min(step, side)).indices(side))
        else:
            # Unlike Python's, a start before the first element is that element.
            line = range(side)[max(start, -side) :: step][: call.result[axis - 1]]
            backwards.append(picking(axis, np.array(line)))
    return [Layer(Operation(_sliced, tuple(cuts))), *backwards]


def _sliced(x: Tensor, cuts: tuple[slice, ...]) -> Tensor:
    return x[cuts]


def _pad(call: Call) -> list[Layer]:
    pads, fill = call.take("pads", place=1), np.ravel(call.take("value", 0.0, place=2))
    axes = list(map(call.axis, call.take("axes", range(len(call.shape)), place=3)))
    ends = {axis: pads[n :: len(axes)] for n, axis in enumerate(axes) if any(pads[n :: len(axes)])}
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode != "constant":
        lines = {axis: _padded_line(call.shape[axis - 1], ends[axis], mode) for axis in ends}
        return [picking(axis, line) for axis, line in lines.items()] or _identity(call)
    last_first = range(len(call.shape), min([*ends, max(1, len(call.shape) - 1)]) - 1, -1)
    widths = [width for axis in last_first for width in ends.get(axis, (0, 0))]
    padding = Operation(functional.pad, widths, "constant", float(fill[0]) if len(fill) else 0.0)
    return [Layer(padding, "whole" if 1 in ends else "images")]


def _padded_line(side: int, widths: Sequence[int], mode: Any) -> np.ndarray:
    """A negative width crops, and does so first."""
    before, after = widths
    kept = np.arange(max(-before, 0), side - max(-after, 0))
    return np.pad(kept, (max(before, 0), max(after, 0)), mode)


def _expand(call: Call) -> list[Layer]:
    call.stored(1)
    added = (1,) * (len(call.result) - len(call.shape))
    before = added + call.network.shapes[call.computed[0]]
    sides = [-1 if old == new else new for old, new in zip(before, call.result, strict=True)]
    return [Layer(Operation(_expanded, added + call.shape, sides))]


def _expanded(x: Tensor, shape: Sequence[int], sides: Sequence[int]) -> Tensor:
    return _reshaped(x, shape).expand(-1, *sides)


def _tile(call: Call) -> list[Layer]:
    return [Layer(Operation(torch.tile, (1, *call.take("repeats", place=1))))]


def _space_to_depth(x: Tensor, block: int, mode: str) -> Tensor:
    x = functional.pixel_unshuffle(x, block)
    return x.unflatten(1, (-1, block**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


def _depth_to_space(x: Tensor, block: int, mode: str) -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (block**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, block)


def _blocks(move: Callable[[Tensor, int, str], Tensor], call: Call) -> list[Layer]:
    how = call.take("blocksize"), call.choice("mode", "DCR", "CRD")
    return [Layer(Operation(move, *how), "images")]


def _identity(_call: Call) -> list[Layer]:
    return [Layer(nn.Identity())]


def _dropout(call: Call) -> list[Layer]:
    if call.take("training_mode", False, place=2):
        call.refuse("is in training mode (call model.eval() before exporting)")
    call.take("seed")
    return [Layer(nn.Dropout(call.take("ratio", 0.5, place=1)))]


def _cast(call: Call) -> list[Layer]:
    """The module computes in one floating type throughout."""
    wanted = onnx.TensorProto.DataType.Name(call.take("to", onnx.TensorProto.FLOAT))
    if wanted not in _FLOAT_TYPES:
        call.refuse(f"rounds the image's values to {wanted.lower()}")
    call.pass_over("saturate", "round_mode")
    return [Layer(Operation(_as_float))]


def _as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


MOVEMENT_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "Gather": _gather,
    "Slice": _slice,
    "Pad": _pad,
    "Expand": _expand,
    "Tile": _tile,
    "SpaceToDepth": partial(_blocks, _space_to_depth),
    "DepthToSpace": partial(_blocks, _depth_to_space),
    "Identity": _identity,
    "Dropout": _dropout,
    **dict.fromkeys(("Cast", "CastLike"), _cast),
}
