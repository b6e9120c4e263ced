"""Opening an ONNX file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, inliner, numpy_helper, version_converter

from prunery.importers.onnx.declared import ImageInput, image_input, recorded
from prunery_runtime.errors import ModelFileError, PruneryError, UnsupportedModelError, name_some
from prunery_runtime.graph.confidence import Confidence
from prunery_runtime.images.preprocess import PIXELS, ImageShape, Preprocess
from prunery_runtime.paths import user_path

OLDEST_OPSET = 11
# Protobuf's own limit, in which the model goes to ONNX Runtime.
_MOST_BYTES = 1 << 31
_QUANTISED = ("Quantize", "Dequantize", "QLinear", "QGemm", "Integer", "NBits", "MatMulBnb4")
_USUAL_SIDE = 224


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    proto: onnx.ModelProto
    image: ImageInput
    classes: tuple[str, ...] | None
    preprocess: Preprocess | None
    blue_first: bool
    confidence: Confidence | None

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
        _mend_text(proto)
        _load_external_data(proto, path)
        proto = inliner.inline_local_functions(proto) if proto.functions else proto
        _fill_in_sparse_tensors(proto)
        classes, preprocess, blue_first, confidence = recorded(proto)
    except MemoryError:
        raise
    except Exception as error:  # Each way of being damaged has its own exception type.
        cause = " ".join(str(error).split()).rstrip(".")
        cause = "it is cut short, or is not ONNX" if "parsing message" in cause else cause
        raise ModelFileError(f"{path} is not a usable ONNX model: {cause}.") from None
    _refuse_quantised(proto, path)
    image = image_input(proto, path)
    if image.dtype == np.uint8:
        preprocess = preprocess or PIXELS["0-255"]
    return OnnxFile(path, _recent(proto, path), image, classes, preprocess, blue_first, confidence)


def opset_of(proto: onnx.ModelProto) -> int:
    return max((s.version for s in proto.opset_import if s.domain in ("", "ai.onnx")), default=0)


def _require_small(size: int) -> None:
    if size >= _MOST_BYTES:
        raise ValueError("it is over the limit of 2 GiB")


def _messages(message: Any) -> Iterator[Any]:
    """It and all inside it, at any depth: in attributes, branches and functions too."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):
            for each in value:
                yield from _messages(each)
        elif message.HasField(field.name):
            yield from _messages(value)


def _load_external_data(proto: onnx.ModelProto, path: Path) -> None:
    folder = path.parent.resolve()
    tensors = (each for each in _messages(proto) if isinstance(each, onnx.TensorProto))
    external = list(filter(external_data_helper.uses_external_data, tensors))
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


def _mend_text(proto: onnx.ModelProto) -> None:
    """Protobuf hands over as bytes any text that is not UTF-8."""

    def text(value: str | bytes) -> str:
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value

    for message in _messages(proto):
        for field in message.DESCRIPTOR.fields:
            if field.type != field.TYPE_STRING:
                continue
            if isinstance(value := getattr(message, field.name), bytes):
                setattr(message, field.name, text(value))
            elif not isinstance(value, str):
                value[:] = map(text, list(value))


def _fill_in_sparse_tensors(proto: onnx.ModelProto) -> None:
    """ONNX Runtime computes with them as dense ones too."""
    graphs = [each for each in _messages(proto) if isinstance(each, onnx.GraphProto)]
    constants = [node for graph in graphs for node in graph.node if node.op_type == "Constant"]
    held = [each for node in constants for each in node.attribute if each.name == "sparse_value"]
    sparse = [each for each in _messages(proto) if isinstance(each, onnx.SparseTensorProto)]
    _require_small(4 * sum(math.prod(each.dims) for each in sparse))
    for attribute in held:
        attribute.CopyFrom(helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    for graph in graphs:
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Its indices count through the flattened tensor, or are rows of coordinates."""
    values, places = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense[np.unravel_index(places, dense.shape) if places.ndim == 1 else tuple(places.T)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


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
