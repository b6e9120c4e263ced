"""Asking ONNX Runtime for any of the values inside a model."""

import os
import re
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from prunery.importers.onnx.reading import OnnxFile
from prunery_runtime.errors import ModelFileError

Values = dict[str, np.ndarray]
_SHAPE = "prunery: shape of "


def run_file(
    file: OnnxFile, batches: Sequence[np.ndarray], values: Sequence[str], shapes: Sequence[str] = ()
) -> tuple[list[Values], dict[str, tuple[int, ...]]]:
    """The named `values` for each NCHW batch, and the shapes of those named in `shapes`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    proto.graph.node.extend(helper.make_node("Shape", [name], [_SHAPE + name]) for name in shapes)
    wanted = list(dict.fromkeys([*values, *(_SHAPE + name for name in shapes)]))
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        results = [session.run(wanted, file.image.feed(images)) for images in batches]
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no type.
        size = "x".join(map(str, batches[0].shape[2:]))
        free = f" at {size} (--image-size sets that)" if None in file.image.sides else ""
        raise ModelFileError(
            f"ONNX Runtime cannot run {file.path}{free}, so there is nothing to check an import "
            f"against. It says: {_plainly(error)}"
        ) from None
    found = [dict(zip(wanted, each, strict=True)) for each in results]
    return found, {name: tuple(found[0][_SHAPE + name].tolist()) for name in shapes}


def _plainly(error: Exception) -> str:
    """Without its status code, and the places in ONNX Runtime's own source."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(cc|h):\d+ (\S+ ){0,2}?\S*::\S+?\(.*?\) (const )?", "", text)[:500]
