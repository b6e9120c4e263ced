"""Timing a model file against the dense one, as float32 and as int8."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from prunery.compress.measure import measure
from prunery.compress.peers import baselines, has_openvino, onnx_runtime
from prunery.compress.quantization.int8 import QuantizerError, static_int8
from prunery.export.destination import exported_bytes
from prunery.export.to_onnx import to_onnx
from prunery.runs.folder import RunFolder
from prunery.runs.report.accuracy import percent_right
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryWarning
from prunery_runtime.graph.model_file import ModelFile, read_model

if TYPE_CHECKING:
    from prunery.compress.labelled import LabelledImages


def bench(
    model: Path,
    dense: Path | None,
    dataset: str | None,
    *,
    int8: bool,
    threads: int,
    batch_size: int,
    seconds: float,
) -> dict[str, Any]:
    """Accuracies are measured on `dataset`, or else are the ones that the model's run recorded."""
    engine, after = Engine(model, 1), read_model(model, keep_sparse=True)
    run = RunFolder(model.parent)
    recorded = run.read_result() if model == run.model and run.finished and not dense else None
    if recorded and recorded.has_dense_model and not run.dense_model.exists():
        warnings.warn(
            f"{run.dense_model} is lost. The run's command builds it again.", PruneryWarning, 1
        )
        recorded = None
    dense = dense or (run.dense_model if model == run.model and run.dense_model.exists() else model)
    before = read_model(dense)
    shape = before.graph.input_shape
    images = own = None
    if dataset:
        images, own = _open_for_both(before, dense, after, model, dataset)
    dense_onnx = to_onnx(before)
    # Ranges taken from noise give the same time and size, though not the same accuracy.
    noise = np.random.default_rng(0).standard_normal((1, 2, *shape), np.float32)
    try:
        int8_onnx = (
            static_int8(dense_onnx, images.calibration() if images else noise) if int8 else None
        )
    except QuantizerError as error:
        warnings.warn(str(error), PruneryWarning, 1)
        int8_onnx = None
    openvino_shape = (batch_size, *shape) if has_openvino() else None
    beside = baselines(dense_onnx, int8_onnx, threads, openvino_shape)
    if model != dense:
        beside["onnxruntime"] = onnx_runtime(to_onnx(read_model(model)), threads)
    options: dict[str, Any] = {"threads": threads, "batch_size": batch_size, "seconds": seconds}
    measured = measure(
        after, own, [own.test] if own else [], beside=beside, dense_shape=shape, **options
    )
    accuracy: dict[str, float | None] = {}
    if images and own:
        accuracy["engine"] = percent_right(own.test.labels.numpy(), *measured.predictions)
        for name, run_it in baselines(dense_onnx, int8_onnx).items():
            accuracy[name] = images.accuracy(run_it, images.test)
    elif recorded:
        accuracy["engine"] = recorded.test_accuracy
        accuracy["dense_onnxruntime"] = recorded.dense_test_accuracy
        accuracy["dense_onnxruntime_int8"] = recorded.int8_test_accuracy if int8 else None
    return {
        **measured.timing(),
        **options,
        "int8": int8,
        "dense": str(dense),
        "number": "float32" if after.ranges is None else "int16",
        "file_bytes": model.stat().st_size,
        "dense_bytes": dense_onnx.ByteSize(),
        "int8_file_bytes": None if int8_onnx is None else exported_bytes(int8_onnx),
        "unlabelled": images.unlabelled if images else bool(recorded and recorded.unlabelled),
        "accuracy": {name: each for name, each in accuracy.items() if each is not None},
        "layers": engine.profile(),
    }


def _open_for_both(
    before: ModelFile, dense: Path, after: ModelFile, model: Path, dataset: str
) -> "tuple[LabelledImages, LabelledImages]":
    """The images that neither model knows, as each one takes them. Only this needs torch."""
    from prunery.commands.model_images import open_images
    from prunery.data.classes import relabel

    images = open_images(before, dense, dataset, model)
    takes = [(each.classes, each.preprocess, each.graph.input_shape) for each in (before, after)]
    if takes[0] == takes[1]:
        return images, images
    own = open_images(after, model, dataset, dense)
    if images.unlabelled:
        taught = relabel(images.test, before.class_names, after.class_names)
        own = replace(own, test=replace(own.test, labels=taught.labels))
    return images, own
