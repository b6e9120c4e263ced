"""Opening an ONNX file, and what it says about its images."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, inliner, version_converter

from prunery.errors import ModelFileError, PruneryError, UnsupportedModelError, name_some
from prunery.images.preprocess import PIXELS, ImageShape, Preprocess
from prunery.paths import user_path

OLDEST_OPSET = 11
# Protobuf's own limit, in which the model goes to ONNX Runtime.
_MOST_BYTES = 1 << 31
_QUANTISED = ("Quantize", "Dequantize", "QLinear", "QGemm", "Integer", "NBits", "MatMulBnb4")
_PIXEL_TYPES = ("float32", "float16", "float64", "uint8")
_USUAL_SIDE = 224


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


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    proto: onnx.ModelProto
    image: ImageInput
    classes: tuple[str, ...] | None
    preprocess: Preprocess | None

    def size(self, wanted: int | tuple[int, int] | None) -> tuple[int, int] | None:
        """The height and width to work at; None if neither the file nor the user says."""
        height, width = self.image.sides
        if wanted is None:
            return (height or _USUAL_SIDE, width or _USUAL_SIDE) if height or width else None
        size = (wanted, wanted) if isinstance(wanted, int) else (wanted[0], wanted[1])
        if (height or size[0], width or size[1]) != size:
            raise PruneryError(
                f"{self.path} takes images of {height or 'any'}x{width or 'any'}, not "
                f"{size[0]}x{size[1]}. Leave --image-size out, or export the model at that size."
            )
        return size

    def shape(self, wanted: int | tuple[int, int] | None) -> ImageShape:
        return (self.image.channels, *(self.size(wanted) or (_USUAL_SIDE, _USUAL_SIDE)))


def read_onnx(path: str | Path) -> OnnxFile:
    path = user_path(path)
    if not path.is_file():
        raise ModelFileError(f"There is no ONNX file at {path}.")
    try:
        _require_small(path.stat().st_size)
        proto = onnx.load(path, "protobuf", load_external_data=False)
        if not (proto.graph.node and opset_of(proto)):
            raise ValueError("it holds no graph")
        _load_external_data(proto, path)
        proto = inliner.inline_local_functions(proto) if proto.functions else proto
        recorded = _recorded(proto)
    except MemoryError:
        raise
    except Exception as error:  # Each way of being damaged has its own exception type.
        cause = " ".join(str(error).split()).rstrip(".")
        cause = "it is cut short, or is not ONNX" if "parsing message" in cause else cause
        raise ModelFileError(f"{path} is not a usable ONNX model: {cause}.") from None
    _refuse_quantised(proto, path)
    image = _image_input(proto, path)
    classes, preprocess = recorded
    if image.dtype == np.uint8:
        preprocess = preprocess or PIXELS["0-255"]
    return OnnxFile(path, _recent(proto, path), image, classes, preprocess)


def opset_of(proto: onnx.ModelProto) -> int:
    return max((s.version for s in proto.opset_import if s.domain in ("", "ai.onnx")), default=0)


def _require_small(size: int) -> None:
    if size >= _MOST_BYTES:
        raise ValueError("it is over the limit of 2 GiB")


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor at any depth: in attributes, branches and functions too."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(each)


def _load_external_data(proto: onnx.ModelProto, path: Path) -> None:
    folder = path.parent.resolve()
    external = list(filter(external_data_helper.uses_external_data, _tensors(proto)))
    files = {e.value for tensor in external for e in tensor.external_data if e.key == "location"}
    for name in sorted(files):
        if not (folder / name).resolve().is_relative_to(folder):
            raise ValueError(
                f"its weights are in {name!r}, which leads out of the model's folder. Copy the "
                "model and its weights into one folder, as files and not as links"
            )
        if not (folder / name).is_file():
            raise ValueError(f"its weights are in {name!r}, which must lie beside it")
    _require_small(path.stat().st_size + sum((folder / name).stat().st_size for name in files))
    for tensor in external:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _is_ours(proto: onnx.ModelProto) -> bool:
    return proto.producer_name == "prunery"


def _recorded(proto: onnx.ModelProto) -> tuple[tuple[str, ...] | None, Preprocess | None]:
    """What `prunery export` notes. Other tools may mean something else by the same keys."""
    noted = {each.key: each.value for each in proto.metadata_props if _is_ours(proto)}
    classes, preprocess = (json.loads(noted.get(key, "null")) for key in ("classes", "preprocess"))
    return classes and tuple(map(str, classes)), preprocess and Preprocess(**preprocess)


def _refuse_quantised(proto: onnx.ModelProto, path: Path) -> None:
    found = {n.op_type for n in proto.graph.node if any(sign in n.op_type for sign in _QUANTISED)}
    if found:
        raise UnsupportedModelError(
            f"{path} is quantised already (it has {name_some(sorted(found))}). Its weights are "
            "rounded and its ranges fixed, so it cannot be trained or quantised again. Give the "
            "float32 model that it was made from."
        )


def _recent(proto: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    if opset_of(proto) >= OLDEST_OPSET:
        return proto
    # Before version 4, every stored tensor had to be an input, and the converter adds some.
    proto.ir_version = max(proto.ir_version, 4)
    try:
        return version_converter.convert_version(proto, OLDEST_OPSET)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
        raise UnsupportedModelError(
            f"{path} has opset {opset_of(proto)}, and onnx cannot bring it up to date. "
            f"Export it with opset {OLDEST_OPSET} or later."
        ) from None


def _image_input(proto: onnx.ModelProto, path: Path) -> ImageInput:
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
    layout = "NCHW" if _is_ours(proto) and len(sides) == 4 else _layout(sides)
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
