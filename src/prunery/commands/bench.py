"""Timing a model file against the dense one, as float32 and as int8."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from prunery.compress.quantization.int8 import QuantizerError, static_int8
from prunery.compress.timing.compare import compare
from prunery.compress.timing.peers import has_openvino, onnx_runtime
from prunery.export.to_onnx import to_onnx
from prunery.runs.folder import RunFolder
from prunery.runs.losses import had_dense_model
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.graph.model_file import read_model


def bench(
    model: Path, dense: Path | None, dataset: str | None, *, int8: bool, **options: Any
) -> dict[str, Any]:
    """Accuracies are measured on `dataset`, or else are the ones that the model's run recorded."""
    engine, after = Engine(model, 1), read_model(model, keep_sparse=True)
    run = RunFolder(model.parent)
    recorded = run.read_result() if model == run.model and run.finished and not dense else None
    if recorded and had_dense_model(recorded) and not run.dense_model.exists():
        warnings.warn(
            f"{run.dense_model} is lost. The run's command builds it again.", PruneryWarning, 1
        )
        recorded = None
    dense = dense or (run.dense_model if model == run.model and run.dense_model.exists() else model)
    before = read_model(dense)
    if before.graph.input_shape != engine.input_shape:
        raise PruneryError(f"{dense} and {model} take images of different shapes.")
    dense_onnx = to_onnx(before)
    accuracy: dict[str, float | None] = {}
    images, unlabelled = None, bool(recorded and recorded.unlabelled)
    if dataset:
        from prunery.compress.labelled import open_images
        from prunery.data.classes import relabel

        own = images = open_images(before, dense, dataset, model)
        unlabelled = images.unlabelled
        if (before.classes, before.preprocess) != (after.classes, after.preprocess):
            own = open_images(after, model, dataset, dense)
            if unlabelled:
                taught = relabel(images.test, before.class_names, after.class_names)
                own = replace(own, test=replace(own.test, labels=taught.labels))
        accuracy["engine"] = own.accuracy(Engine(model), own.test)
        accuracy["dense_onnxruntime"] = images.accuracy(onnx_runtime(dense_onnx), images.test)
    elif recorded:
        accuracy["engine"] = recorded.test_accuracy
        accuracy["dense_onnxruntime"] = recorded.dense_test_accuracy
        accuracy["dense_onnxruntime_int8"] = recorded.int8_test_accuracy if int8 else None
    # Ranges taken from noise give the same time and size, though not the same accuracy.
    noise = np.random.default_rng(0).standard_normal((1, 2, *engine.input_shape), np.float32)
    try:
        rival = static_int8(dense_onnx, images.calibration() if images else noise) if int8 else None
    except QuantizerError as error:
        warnings.warn(str(error), PruneryWarning, 1)
        rival = None
    if images and rival is not None:
        accuracy["dense_onnxruntime_int8"] = images.accuracy(onnx_runtime(rival), images.test)
    return {
        **compare(model, dense, openvino=has_openvino(), int8=rival, **options),
        **options,
        "int8": int8,
        "dense": str(dense),
        "number": "float32" if after.ranges is None else "int16",
        "file_bytes": model.stat().st_size,
        "dense_bytes": dense_onnx.ByteSize(),
        "int8_file_bytes": None if rival is None else rival.ByteSize(),
        "unlabelled": unlabelled,
        "accuracy": {name: each for name, each in accuracy.items() if each is not None},
        "layers": engine.profile(),
    }
