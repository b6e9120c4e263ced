"""Writing a model for another runtime, once its answers have been checked there."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from prunery.compress.peers import onnx_runtime
from prunery.export.destination import check_name, check_replaceable, write_output
from prunery.export.to_onnx import to_onnx
from prunery.importers.logit_error import TOLERANCE, logit_error
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.model_file import ModelFile, read_model

_SUFFIXES = {"onnx": (".onnx",), "torch": (".pt2", ".pt", ".pth")}
_FORMATS = (
    "`export` writes ONNX (model.onnx) or, with --format torch, a torch.export program "
    "(model.pt2). --format c and --format wasm each write a folder."
)


def export_model(
    path: Path, kind: str | None, out: Path, quantize: str = "none", dataset: str | None = None
) -> dict[str, Any]:
    kind = kind or ("torch" if out.suffix.lower() == ".pt2" else "onnx")
    if quantize == "int8" and kind != "onnx":
        raise PruneryError("--quantize int8 is for --format onnx.")
    if (quantize == "int8") != bool(dataset):
        raise PruneryError("Give --quantize int8 and --dataset together: images set its ranges.")
    check_name(out, _SUFFIXES[kind], _FORMATS)
    check_replaceable(out, suffix := _SUFFIXES[kind][0])
    model = read_model(path)
    images = np.random.default_rng(0).standard_normal((3, *model.graph.input_shape), np.float32)
    if kind == "onnx":
        proto = to_onnx(model)
        content, logits = proto.SerializeToString(), onnx_runtime(proto)(images)
    else:
        import torch

        from prunery.export.to_torch import exported_program

        content = exported_program(model)
        module = torch.export.load(io.BytesIO(content)).module()
        logits = module(torch.from_numpy(images)).detach().numpy()
    # An int16 model goes out as its rounded weights in float32.
    error = logit_error(logits, Engine(replace(model, ranges=None), 1)(images))
    if not error <= TOLERANCE:
        raise PruneryError(
            f"The exported model's logits are off by {error:.1e}. Nothing was written."
        )
    scores: dict[str, Any] = {}
    if dataset:
        content, scores = _as_int8(proto, model, path, dataset)
    weights = [node.tensors["weight"] for node in model.graph.nodes if node.op == "conv"]
    zeros = sum(int((w == 0).sum()) for w in weights) / max(1, sum(w.size for w in weights))
    return {
        "path": str(out),
        "file_bytes": write_output(out, content, suffix),
        "logit_error": error,
        "zeros": zeros,
    } | scores


def _as_int8(
    proto: onnx.ModelProto, model: ModelFile, path: Path, dataset: str
) -> tuple[bytes, dict[str, Any]]:
    from prunery.commands.model_images import open_images
    from prunery.compress.quantization.mixed_int8 import quantize_int8

    images, before = open_images(model, path, dataset), onnx_runtime(proto)
    images.warn_if_at_chance(before)
    int8 = quantize_int8(model, images.samples())
    return int8.proto.SerializeToString(), {
        "logit_error": int8.logit_error,
        "in_float32": int8.in_float32,
        "unlabelled": images.unlabelled,
        "test_images": len(images.test),
        "test_accuracy": images.accuracy(onnx_runtime(int8.proto), images.test),
        "float_test_accuracy": images.accuracy(before, images.test),
    }
