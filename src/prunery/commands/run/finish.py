"""From a trained model to the deliverable, its measurements and its report."""

import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from onnx import ModelProto
from torch import nn

from prunery import __version__
from prunery.commands.run.changes import changed_images
from prunery.commands.run.next_step import next_step
from prunery.commands.run.picture_check import check_pictures
from prunery.compress.deliverable import as_model_file, folded
from prunery.compress.labelled import LabelledImages
from prunery.compress.quantization.int8 import QuantizerError, static_int8
from prunery.compress.quantize import quantize
from prunery.compress.timing.compare import anchored, compare
from prunery.compress.timing.peers import onnx_runtime
from prunery.compress.weight_counts import given_bytes, given_nonzero, weight_counts
from prunery.data.dataset import Data, find_copies
from prunery.data.split import Split
from prunery.export.to_onnx import to_onnx
from prunery.importers.capture.logit_error import LARGEST_LOGIT_ERROR, logit_error
from prunery.importers.models.weights import state_digest, write_state
from prunery.importers.models.working_copy import copy_of
from prunery.runs.folder import RunFolder, write_versioned
from prunery.runs.report.accuracy import at_chance, class_table, has_collapsed, percent_right
from prunery.runs.report.doubts import doubts, picture_doubts
from prunery.runs.report.failures import failures
from prunery.runs.report.run_page import write_run_page
from prunery.runs.report.verdict import deciding, verdict
from prunery.runs.result import Copies, JobFacts, Result, delivered_candidate, stages_to
from prunery.runs.settings.prune import PruneSettings
from prunery.runs.settings.run import RunSettings
from prunery.terminal import say
from prunery.train.divergence import far_below
from prunery.train.feed import Feed
from prunery.train.hardware import Hardware
from prunery.train.loop import Trainer
from prunery_runtime.atomic import write_atomically
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.graph.model_file import ModelFile, write_model
from prunery_runtime.graph.shrink import ignores_input, shrink

TIMING_SECONDS = 1.5
# On fewer held-out images, a poor score may be bad luck, unless the dense model does far better.
_FEWEST_FOR_A_COLLAPSE = 100


@dataclass(frozen=True)
class Outcome:
    """The stage whose model is delivered, the dense start, and what the job adds to the result."""

    stage: str
    dense: nn.Module | None
    facts: JobFacts


class _Answers(NamedTuple):
    labels: np.ndarray
    found: np.ndarray
    # The dense model's.
    before: np.ndarray | None


def finish_run(settings: RunSettings, trainer: Trainer, outcome: Outcome) -> None:
    """The model file comes into the folder only once it has been judged, and has passed."""
    say("Building, checking and timing the model file")
    folder = trainer.folder
    folder.model.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, folder.model.name)
        result = _measure(settings, trainer, outcome, file)
        content = file.read_bytes()
    if failure := next(failures(result), None):
        result.failure = f"{failure.headline} {failure.reason}"
    result.verdict = verdict(result)
    result.next_step = next_step(deciding(result).step, settings, folder, result)
    _voice_doubts(result)
    write_run_page(folder, result)
    if not failure:
        write_atomically(folder.model, content)
    write_versioned(folder.result, result.as_dict())


def _measure(settings: RunSettings, trainer: Trainer, outcome: Outcome, file: Path) -> Result:
    """Build the deliverable as `file`, and take its figures."""
    folder, data, goal = trainer.folder, trainer.feed.data, outcome.facts.get("goal")
    model = copy_of(trainer.model).cpu().eval()
    write_state(model, folder.weights)
    threads = torch.get_num_threads()
    whole = folded(model, data)
    shrunk = shrink(whole)
    unpruned = whole if outcome.dense is None else folded(outcome.dense, data)
    delivered = as_model_file(shrunk, data)
    dense_file = file
    if outcome.dense is not None or unpruned.macs() != shrunk.macs() or settings.quantize != "none":
        dense_file = folder.dense_model
        write_model(replace(delivered, graph=unpruned), dense_file)
    images, quantization, quantization_error = LabelledImages.of_run(data), None, None
    write_model(delivered, file)
    engine = Engine(file, threads)
    error = _check_engine(engine, model, images.probes(), folder)
    if settings.quantize == "int16":
        try:
            delivered, quantization = quantize(delivered, images)
        except PruneryError as refusal:
            quantization_error = str(refusal)
        else:
            write_model(delivered, file)
            engine = Engine(file, threads)
    val, test = (_answers(split, engine, outcome.dense, trainer) for split in (data.val, data.test))
    labels, found, before = test
    if before is not None:
        write_versioned(folder.changes, changed_images(data, before, found))
    layers = weight_counts(trainer.weights, settings.removes_filters, whole, shrunk)
    total, kept = sum(each["weights"] for each in layers), sum(each["nonzero"] for each in layers)
    stages = stages_to(outcome.stage, goal)
    phases = [each["phase"] for each in trainer.history if each["stage"] in stages]
    int8, int8_error = dense_int8(as_model_file(unpruned, data), images)
    int8_accuracy = images.accuracy(onnx_runtime(int8, threads), data.test) if int8 else None
    timing = compare(file, dense_file, seconds=TIMING_SECONDS, int8=int8)
    if goal and goal["max_ms"] and (point := delivered_candidate(goal["points"], outcome.stage)):
        # A second timing would differ, and could put a model that met its limit over it.
        timing = anchored(timing, point["latency_ms"])
    dense_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
    # A start that was trained here is no longer the one that was given.
    start = None if "dense" in phases else outcome.dense
    return Result(
        prunery_version=__version__,
        command=settings.command,
        arch=settings.arch,
        dataset=settings.dataset,
        seed=settings.seed,
        classes=list(data.classes),
        input_shape=list(data.shape),
        preprocess=delivered.preprocess.as_dict() if delivered.preprocess else None,
        train_images=len(data.train),
        unlabelled=data.unlabelled or None,
        weights_digest=state_digest(model.state_dict()),
        **outcome.facts,
        experiment=_is_experiment(settings) or None,
        stage=outcome.stage,
        epochs=dict(Counter(phases)),
        train_seconds=sum(record["seconds"] for record in trainer.history),
        device=str(trainer.hardware.device),
        precision="bf16" if trainer.hardware.bf16 else "float32",
        data_notes=list(data.notes),
        macs=shrunk.macs(),
        dense_macs=unpruned.macs(),
        file_bytes=file.stat().st_size,
        ignores_input=ignores_input(shrunk),
        dense_bytes=dense_bytes,
        given_bytes=given_bytes(settings, dense_bytes),
        prunable_weights=total,
        given_nonzero_weights=None if start is None else given_nonzero(start, settings.exclude),
        nonzero_weights=kept,
        sparsity=1 - kept / total,
        layers=layers,
        start_may_know_test=data.test_from_train
        and not data.unlabelled
        and _came_trained(settings, data, outcome, phases),
        logit_error=error,
        quantization=quantization,
        quantization_error=quantization_error,
        test_images=len(labels),
        test_accuracy=percent_right(labels, found),
        dense_test_accuracy=None if before is None else percent_right(labels, before),
        val_accuracy=percent_right(*val[:2]),
        at_chance=at_chance(*(val if labels.min() == labels.max() else test)[:2]),
        collapsed=ignores_input(shrunk) or _collapsed(val, test, settings) or None,
        by_class=class_table(data.classes, *test),
        val_by_class=None if before is None else class_table(data.classes, *val),
        copies=_copies(data, found),
        picture_check=check_pictures(engine, data, found),
        **timing,
        int8_test_accuracy=int8_accuracy,
        int8_file_bytes=int8.ByteSize() if int8 else None,
        int8_error=int8_error,
        verdict={"level": "", "headline": "", "reasons": []},
    )


def dense_int8(dense: ModelFile, images: LabelledImages) -> tuple[ModelProto | None, str | None]:
    """The rival, or why there is none."""
    try:
        return static_int8(to_onnx(dense), images.calibration()), None
    except QuantizerError as error:
        return None, str(error)


def _is_experiment(settings: RunSettings) -> bool:
    """Whether the user said by number how much to remove."""
    rate = settings.removes_filters and "pruning_rate" in settings.given
    return rate or bool(settings.given.keys() & {"sparsity", "keep"})


def _collapsed(val: _Answers, test: _Answers, settings: RunSettings) -> bool:
    """Validation must show it. The test images can only confirm it, and choose nothing."""
    pairs = zip(val, test, strict=True)
    both = _Answers._make(None if a is None else np.concatenate([a, b]) for a, b in pairs)
    # Any loss that an accuracy budget allows was asked for.
    budgeted = isinstance(settings, PruneSettings) and settings.searches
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


@torch.no_grad()
def _check_engine(engine: Engine, model: nn.Module, images: np.ndarray, folder: RunFolder) -> float:
    error = logit_error(engine(images), model(torch.from_numpy(images)).numpy())
    if not error <= LARGEST_LOGIT_ERROR:
        raise PruneryError(
            f"The engine's logits differ from the trained model's by {error:.1e}, so no model file "
            f"was kept. The trained weights are safe in {folder.weights}. Please report this."
        )
    return error


def _answers(split: Split, engine: Engine, dense: nn.Module | None, trainer: Trainer) -> _Answers:
    feed, labels = trainer.feed, split.labels.numpy()
    found = LabelledImages.of_run(feed.data).predictions(engine, split)
    if dense is None or (feed.data.unlabelled and split is feed.data.test):
        return _Answers(labels, found, None if dense is None else labels)
    alone = Hardware(trainer.hardware.device)
    feed = Feed(feed.data, alone, feed.rank_batch, False, feed.normalise.layout)
    return _Answers(labels, found, feed.predict(dense, split).numpy())


def _copies(data: Data, found: np.ndarray) -> Copies:
    copies = find_copies(data)
    seen, labels = copies["test_in_train"], data.test.labels.numpy()
    return {
        "test_in_train": int(seen.sum()),
        "val_in_train": int(copies["val_in_train"].sum()),
        "test_in_val": int(copies["test_in_val"].sum()),
        "val_images": len(data.val),
        "example": data.test.name(int(seen.argmax())) if seen.any() else None,
        "accuracy_on_the_rest": None if seen.all() else percent_right(labels[~seen], found[~seen]),
    }
