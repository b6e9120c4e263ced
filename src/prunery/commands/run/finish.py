"""From a trained model to the deliverable, its measurements and its report."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto
from torch import nn

from prunery import __version__
from prunery.commands.run.duplicates import copies_across_splits
from prunery.commands.run.next_step import next_step
from prunery.commands.run.pictures import changed_images, check_pictures
from prunery.commands.run.review import Judge, write_review
from prunery.commands.run.weight_counts import given_bytes, given_nonzero, weight_counts
from prunery.compress.build import Built, build_for_run, unshrunk
from prunery.compress.confidence.figures import sureness
from prunery.compress.labelled import LabelledImages
from prunery.compress.measure import Measurement, measure
from prunery.compress.on_board import board_figures
from prunery.compress.peers import baselines, onnx_runtime
from prunery.compress.quantization.int8 import QuantizerError, static_int8
from prunery.data.dataset import Data
from prunery.export.board.program import BoardProgram
from prunery.export.destination import exported_bytes
from prunery.export.to_onnx import to_onnx
from prunery.importers.models.weights import state_digest, write_state
from prunery.runs.folder import RunFolder, write_versioned
from prunery.runs.limits import Limits
from prunery.runs.lost_files import drop_equal_copies, note_digests, set_aside
from prunery.runs.report.accuracy import (
    at_chance,
    balanced_accuracy,
    class_table,
    has_collapsed,
    percent_right,
)
from prunery.runs.report.doubts import doubts, picture_doubts
from prunery.runs.report.run_page import write_run_page
from prunery.runs.report.summary import int8_is_as_good
from prunery.runs.report.verdict import deciding, failures, verdict
from prunery.runs.result import JobFacts, Result, delivered_candidate, stages_to
from prunery.runs.settings.run import RunSettings
from prunery.terminal import say
from prunery.train.divergence import far_below
from prunery.train.feed import Feed
from prunery.train.hardware import Hardware
from prunery.train.loop import Trainer
from prunery.train.recipes.recipe import Recipe
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.model_file import ModelFile, write_model
from prunery_runtime.graph.shrink import ignores_input

# On fewer held-out images, a poor score may be bad luck, unless the dense model does far better.
_FEWEST_FOR_A_COLLAPSE = 100


@dataclass(frozen=True)
class Outcome:
    """The stage whose model is delivered, the dense start, and what the job adds to the result."""

    stage: str
    dense: nn.Module | None
    facts: JobFacts
    # The same images as `dense` takes them, if it is another net: the baseline of `fit`.
    dense_data: Data | None = None
    judge: Judge | None = None


class _Answers(NamedTuple):
    labels: np.ndarray
    found: np.ndarray
    # The dense model's.
    before: np.ndarray | None


@dataclass(frozen=True)
class Int8Baseline:
    """The dense model as int8 in ONNX Runtime, or why it is not measured."""

    proto: ModelProto | None = None
    test_accuracy: float | None = None
    val_accuracy: float | None = None
    error: str | None = None


def finish_run(settings: RunSettings, trainer: Trainer, outcome: Outcome) -> None:
    """The model file comes into the folder only once it has been judged, and has passed. Until
    then, `fit` keeps its best so far there."""
    say("Building, checking and timing the model file")
    folder, data = trainer.folder, trainer.feed.data
    if "fit" not in outcome.facts:
        set_aside(*_model_files(folder))
    write_state(trainer.model, folder.weights)
    built = checked_build(trainer.model, data, settings.quantize == "int16", folder.weights)
    dense_data = outcome.dense_data or data
    dense = unshrunk(trainer.model if outcome.dense is None else outcome.dense, dense_data)
    shrank = dense.graph.macs() != built.float32.graph.macs()
    has_baseline = outcome.dense is not None or shrank or settings.quantize != "none"
    if has_baseline:
        write_model(dense, folder.dense_model)
    images = LabelledImages.of_run(data)
    measured, int8 = measure_beside(
        built.model, dense, images, LabelledImages.of_run(dense_data), alone=not has_baseline
    )
    before = _dense_answers(outcome.dense, dense_data, trainer)
    labels = data.val.labels.numpy(), data.test.labels.numpy()
    val, test = map(_Answers, labels, measured.predictions, before)
    if test.before is not None:
        write_versioned(folder.changes, changed_images(data, test.before, test.found))
    judge = outcome.judge or Judge(outcome.dense or trainer.model, dense_data, saw_labels=True)
    figures = {
        **_about_the_run(settings, trainer, outcome),
        **_about_the_file(built, dense, images),
        **_about_the_weights(settings, trainer, built),
        **_about_the_answers(settings, data, val, test),
        **outcome.facts,
    }
    result = Result(
        **figures,
        **measured.timing(_judged_ms(outcome)),
        confidence=sureness(built.model, measured.outputs[1], images),
        file_bytes=measured.file_bytes,
        picture_check=check_pictures(measured.engine, data, test.found),
        review=write_review(trainer, judge, test.found, measured.probabilities[1]),
        int8_test_accuracy=int8.test_accuracy,
        int8_file_bytes=exported_bytes(int8.proto) if int8.proto else None,
        int8_error=int8.error,
        verdict={"level": "", "headline": "", "reasons": []},
    )
    if (board := result.limits.target) and built.int16:
        result = replace(result, **board_figures(BoardProgram(built.model), board))
    result.collapsed = result.ignores_input or result.collapsed
    if result.fit:
        _add_baseline(result, to_onnx(dense).ByteSize(), int8)
    _deliver(settings, folder, built.model, result)


def checked_build(model: nn.Module, data: Data, int16: bool, weights: Path) -> Built:
    safe = f"No model file was kept. The trained weights are safe in {weights}."
    try:
        built = build_for_run(model, data, int16=int16)
    except PruneryError as error:
        raise type(error)(f"{error} {safe}") from None
    if math.isnan(built.logit_error):
        raise PruneryError(f"The trained model's outputs are NaN or infinite. {safe}")
    return built


def measure_beside(
    model: ModelFile,
    dense: ModelFile,
    images: LabelledImages,
    dense_images: LabelledImages,
    *,
    alone: bool,
) -> tuple[Measurement, Int8Baseline]:
    """On the validation and test images, and against the dense model in ONNX Runtime. A model
    that is `alone` is that dense model itself."""
    dense_onnx = to_onnx(dense)
    int8 = int8_baseline(dense_onnx, dense_images)
    beside = baselines(dense_onnx, int8.proto)
    if not alone:
        beside["onnxruntime"] = onnx_runtime(to_onnx(model))
    splits, shape = (images.val, images.test), dense.graph.input_shape
    return measure(model, images, splits, beside=beside, dense_shape=shape), int8


def int8_baseline(dense: ModelProto, images: LabelledImages) -> Int8Baseline:
    try:
        proto = static_int8(dense, images.calibration())
    except QuantizerError as error:
        return Int8Baseline(error=str(error))
    run = onnx_runtime(proto, images.threads)
    return Int8Baseline(proto, images.accuracy(run, images.test), images.accuracy(run, images.val))


def _add_baseline(result: Result, float32_bytes: int, int8: Int8Baseline) -> None:
    """In int8 if that is the faster, and as good in validation."""
    latency, result.dense_bytes = result.latency_ms, float32_bytes
    figures = (
        "float32",
        result.dense_test_accuracy,
        result.dense_bytes,
        latency["dense_onnxruntime"],
    )
    if int8.val_accuracy and int8_is_as_good(int8.val_accuracy, result.dense_val_accuracy or 0):
        ms = latency["dense_onnxruntime_int8"]
        if ms < latency["dense_onnxruntime"]:
            figures = "int8", int8.test_accuracy, result.int8_file_bytes or 0, ms
    result.baseline_number, result.baseline_test_accuracy = figures[:2]
    result.baseline_file_bytes, result.baseline_latency_ms = figures[2:]
    result.balanced_accuracy = balanced_accuracy(result.by_class, "correct")


def _deliver(settings: RunSettings, folder: RunFolder, model: ModelFile, result: Result) -> None:
    """result.json comes last, since it stands for all the rest."""
    if failure := next(failures(result), None):
        result.failure = f"{failure.headline} {failure.reason}"
    result.verdict = verdict(result)
    result.next_step = next_step(deciding(result).step, settings, folder, result)
    _voice_doubts(result)
    write_run_page(folder, result)
    if failure:
        folder.model.unlink(missing_ok=True)
    else:
        write_model(model, folder.model)
    note_digests(folder, *_model_files(folder))
    drop_equal_copies(*_model_files(folder))
    write_versioned(folder.result, result.as_dict())


def _model_files(folder: RunFolder) -> list[Path]:
    return [folder.model, folder.dense_model, folder.weights]


def _about_the_run(settings: RunSettings, trainer: Trainer, outcome: Outcome) -> dict[str, Any]:
    data, stages = trainer.feed.data, stages_to(outcome.stage, outcome.facts.get("goal"))
    phases = [each["phase"] for each in trainer.history if each["stage"] in stages]
    # A start that was trained here is no longer the one that was given.
    start = None if "dense" in phases else outcome.dense
    return {
        "prunery_version": __version__,
        "command": settings.command,
        "arch": settings.arch,
        "dataset": settings.dataset,
        "seed": settings.seed,
        "classes": list(data.classes),
        "input_shape": list(data.shape),
        "train_images": len(data.train),
        "unlabelled": data.unlabelled or None,
        "experiment": _is_experiment(settings) or None,
        "stage": outcome.stage,
        "epochs": dict(Counter(phases)),
        "train_seconds": sum(record["seconds"] for record in trainer.history),
        "device": str(trainer.hardware.device),
        "precision": "bf16" if trainer.hardware.bf16 else "float32",
        "data_notes": list(data.notes),
        "given_nonzero_weights": None if start is None else given_nonzero(start, settings.exclude),
        "start_may_know_test": data.test_from_train
        and not data.unlabelled
        and _came_trained(settings, data, outcome, phases),
    }


def _about_the_file(built: Built, dense: ModelFile, images: LabelledImages) -> dict[str, Any]:
    model = built.float32
    return {
        "preprocess": model.preprocess.as_dict() if model.preprocess else None,
        "macs": model.graph.macs(),
        "dense_macs": dense.graph.macs(),
        "ignores_input": ignores_input(model.graph),
        "logit_error": built.logit_error,
        "quantization": built.int16 and images.int16_figures(model, built.int16),
        "quantization_error": built.refusal and str(built.refusal),
    }


def _about_the_weights(settings: RunSettings, trainer: Trainer, built: Built) -> dict[str, Any]:
    graphs = fold(built.captured), built.float32.graph
    layers = weight_counts(trainer.weights, settings.removes_filters, *graphs)
    total, kept = sum(each["weights"] for each in layers), sum(each["nonzero"] for each in layers)
    dense_bytes = 4 * sum(parameter.numel() for parameter in trainer.model.parameters())
    return {
        "weights_digest": state_digest(trainer.model.state_dict()),
        "dense_bytes": dense_bytes,
        "given_bytes": given_bytes(settings, dense_bytes),
        "prunable_weights": total,
        "nonzero_weights": kept,
        "sparsity": 1 - kept / total,
        "layers": layers,
    }


def _about_the_answers(
    settings: RunSettings, data: Data, val: _Answers, test: _Answers
) -> dict[str, Any]:
    labels, found, before = test
    return {
        "test_images": len(labels),
        "test_accuracy": percent_right(labels, found),
        "dense_test_accuracy": None if before is None else percent_right(labels, before),
        "val_accuracy": percent_right(*val[:2]),
        "at_chance": at_chance(*(val if labels.min() == labels.max() else test)[:2]),
        "collapsed": _collapsed(val, test, settings) or None,
        "by_class": class_table(data.classes, *test),
        "val_by_class": None if before is None else class_table(data.classes, *val),
        "copies": copies_across_splits(data, found),
    }


def _judged_ms(outcome: Outcome) -> float | None:
    """The time that met --max-ms. A second timing would differ, and could put the model over."""
    goal = outcome.facts.get("goal")
    if not (goal and goal["max_ms"]) or Limits.of(goal).target:
        return None
    point = delivered_candidate(goal["points"], outcome.stage)
    return point["latency_ms"] if point else None


def _is_experiment(settings: RunSettings) -> bool:
    """Whether the user said by number how much to remove."""
    rate = settings.removes_filters and "pruning_rate" in settings.given
    return rate or bool(settings.given.keys() & {"sparsity", "keep"})


def _collapsed(val: _Answers, test: _Answers, settings: RunSettings) -> bool:
    """Validation must show it. The test images can only confirm it, and choose nothing."""
    pairs = zip(val, test, strict=True)
    both = _Answers._make(None if a is None else np.concatenate([a, b]) for a, b in pairs)
    # Any loss that an accuracy budget allows was asked for.
    budgeted = isinstance(settings, Recipe) and settings.searches
    if (images := len(both.labels)) < _FEWEST_FOR_A_COLLAPSE:
        if budgeted or both.before is None:
            return False
        now, was = (percent_right(both.labels, each) for each in (both.found, both.before))
        if not far_below(now, was, images):
            return False
    return all(
        has_collapsed(labels, found, None if budgeted else before)
        for labels, found, before in (val, both)
    )


def _came_trained(settings: RunSettings, data: Data, outcome: Outcome, phases: list[str]) -> bool:
    """Elsewhere, that is: a run's record keeps its training images out of the test."""
    if settings.weights:
        return not (data.history and data.history.complete)
    return outcome.dense is not None and "dense" not in phases


def _voice_doubts(result: Result) -> None:
    """From Python, nothing prints the verdict."""
    for doubt in doubts(result):
        if doubt.call:
            cure = "" if doubt.step.action else f" {doubt.step.text}"
            warnings.warn(doubt.reason + cure, PruneryWarning, 1)
        elif doubt in picture_doubts(result):
            say(doubt.reason)


def _dense_answers(
    dense: nn.Module | None, data: Data, trainer: Trainer
) -> list[np.ndarray | None]:
    """On the validation and the test images."""
    if dense is None:
        return [None, None]
    alone, feed = Hardware(trainer.hardware.device), trainer.feed
    feed = Feed(data, alone, feed.rank_batch, False, feed.normalise.layout)
    val = feed.predict(dense, data.val)
    return [
        val.numpy(),
        (data.test.labels if data.unlabelled else feed.predict(dense, data.test)).numpy(),
    ]
