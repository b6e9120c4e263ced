"""What an ONNX file says of its input and its classes, by its shapes and its metadata."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from prunery_runtime.errors import UnsupportedModelError, name_some
from prunery_runtime.graph.confidence import Confidence
from prunery_runtime.images.preprocess import PIXELS, Preprocess

_PIXEL_TYPES = ("float32", "float16", "float64", "uint8")
# The image entries of ONNX's MetadataProps.md, whose keys and values ignore case.
_FORMAT, _GAMMA, _RANGE = (
    "Image.BitmapPixelFormat",
    "Image.ColorSpaceGamma",
    "Image.NominalPixelRange",
)
_RANGES = {
    "nominalrange_0_255": PIXELS["0-255"],
    "normalized_0_1": PIXELS["0-1"],
    "normalized_1_1": PIXELS["signed"],
    "nominalrange_16_235": Preprocess((-16 / 219,), (1 / 219,)),
}
_FOLLOWED = {_FORMAT: ("gray8", "rgb8", "bgr8"), _GAMMA: ("srgb",), _RANGE: tuple(_RANGES)}


@dataclass(frozen=True)
class ImageInput:
    """`layout` orders the letters of NCHW, or is NHW for grey images. A free side is None."""

    name: str
    dtype: np.dtype
    layout: str
    batch: int
    channels: int
    sides: tuple[int | None, int | None]

    def feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        order = ["NCHW".index(axis) for axis in self.layout]
        arranged = images.transpose(order) if "C" in self.layout else images[:, 0]
        return {self.name: np.ascontiguousarray(arranged, self.dtype)}


def image_input(proto: onnx.ModelProto, path: Path) -> ImageInput:
    graph = proto.graph
    stored = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in stored]
    if len(inputs) != 1:
        raise UnsupportedModelError(
            f"{path} has {len(inputs)} inputs ({name_some(each.name for each in inputs)}). "
            "Export it with the images as its only input."
        )
    name, kind = inputs[0].name, inputs[0].type.tensor_type
    sides = [side.dim_value if side.dim_value > 0 else None for side in kind.shape.dim]
    known = kind.elem_type in helper.get_all_tensor_dtypes()
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type) if known else np.dtype(object)
    denoted = [side.denotation == "DATA_CHANNEL" for side in kind.shape.dim]
    if len(sides) == 4 and (_is_ours(proto) or denoted[1] or denoted[3]):
        layout = "NHWC" if denoted[3] else "NCHW"
    else:
        layout = _layout(sides)
    if len(sides) == 4 and not (layout and sides[layout.index("C")]):
        layout, channels = _at_first_convolution(graph, name)
        if layout:
            sides[layout.index("C")] = channels
    if not layout or dtype.name not in _PIXEL_TYPES:
        shown = "x".join(str(side or "?") for side in sides) or "no stated shape"
        raise UnsupportedModelError(
            f"The input {name!r} of {path} is {dtype.name} of {shown}, which is no batch of "
            "images. Export it with a float or uint8 input, NCHW or NHWC, whose number of "
            "channels is fixed."
        )
    by_axis = dict(zip(layout, sides, strict=True))
    batch, channels = by_axis["N"] or 1, by_axis.get("C") or 1
    return ImageInput(name, dtype, layout, batch, channels, (by_axis["H"], by_axis["W"]))


def _layout(sides: list[int | None]) -> str:
    match sides:
        case [_, first, _, int(last)] if last <= 4 and (first is None or last < first):
            return "NHWC"
        case [_, int(), _, _]:
            return "NCHW"
        case [_, int(height), int(width)] if min(height, width) > 4:
            return "NHW"
    return ""


def _at_first_convolution(graph: onnx.GraphProto, image: str) -> tuple[str, int | None]:
    """The layout and the channels, for an input whose every axis is free, as Optimum leaves it.

    ONNX Runtime would refuse images of any other, so a mistake here cannot pass unseen.
    """
    filters, layouts = {each.name: each.dims for each in graph.initializer}, {image: "NCHW"}
    for node in graph.node:
        layout = next((layouts[name] for name in node.input if name in layouts), None)
        if layout is None or node.op_type in ("Shape", "Size"):
            continue
        attributes = {each.name: each for each in node.attribute}
        if node.op_type == "Conv":
            dims = filters.get("".join(node.input[1:2]), ())
            groups = attributes["group"].i if "group" in attributes else 1
            return (layout, dims[1] * groups) if len(dims) == 4 else ("", None)
        if "perm" in attributes and list(attributes["perm"].ints) == [0, 3, 1, 2]:
            layout = "NHWC"
        layouts |= dict.fromkeys(filter(None, node.output), layout)
    return "", None


class Recorded(NamedTuple):
    classes: tuple[str, ...] | None
    preprocess: Preprocess | None
    blue_first: bool
    confidence: Confidence | None


def _is_ours(proto: onnx.ModelProto) -> bool:
    return proto.producer_name == "prunery"


def recorded(proto: onnx.ModelProto) -> Recorded:
    noted = {each.key.lower(): each.value for each in proto.metadata_props}
    image = {key: noted.get(key.lower(), "").lower() for key in _FOLLOWED}
    for key, value in image.items():
        if value and value not in _FOLLOWED[key]:
            raise ValueError(
                f"its {key} is {noted[key.lower()]!r}, and prunery cannot prepare such pictures"
            )
    # What `prunery export` notes. Other tools may mean something else by the same keys.
    own = noted if _is_ours(proto) else {}
    classes, preprocess, confidence = (
        json.loads(own.get(key, "null")) for key in ("classes", "preprocess", "confidence")
    )
    return Recorded(
        classes and tuple(map(str, classes)),
        Preprocess(**preprocess) if preprocess else _RANGES.get(image[_RANGE]),
        image[_FORMAT] == "bgr8",
        confidence and Confidence(**confidence),
    )
