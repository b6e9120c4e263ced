"""From a trained model to the deliverable, its measurements and its report."""

import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor, nn

from prunery import __version__
from prunery.convert.capture import capture
from prunery.convert.logit_error import LARGEST_LOGIT_ERROR, logit_error
from prunery.convert.to_onnx import to_onnx
from prunery.data.copies import find_copies
from prunery.data.dataset import Data
from prunery.deliver import save
from prunery.engine.engine import Engine
from prunery.errors import PruneryError, PruneryWarning
from prunery.graph.fold import fold
from prunery.graph.model_file import ModelFile, write_model
from prunery.graph.shrink import ignores_input, shrink
from prunery.jobs.changes import changed_images
from prunery.jobs.labelled import LabelledImages
from prunery.jobs.picture_check import check_pictures
from prunery.jobs.quantize import quantize
from prunery.jobs.weight_counts import weight_counts
from prunery.models.weights import read_state, restore_state, state_digest, write_state
from prunery.models.working_copy import copy_of
from prunery.quantization.int8 import QuantizerError, static_int8
from prunery.reports.accuracy import at_chance, class_table, percent_right
from prunery.reports.doubts import doubts, picture_doubts
from prunery.reports.run_page import write_run_page
from prunery.reports.verdict import verdict
from prunery.runs.folder import RunFolder, write_versioned
from prunery.runs.result import Copies, JobFacts, Result, Trial, stages_to
from prunery.settings.run import RunSettings
from prunery.terminal import say
from prunery.timing.compare import compare
from prunery.timing.peers import onnx_runtime
from prunery.training.feed import Feed
from prunery.training.hardware import Hardware
from prunery.training.loop import Trainer

TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Outcome:
    """The stage whose model is delivered, the dense start, and what the job adds to the result."""

    stage: str
    dense: nn.Module | None
    facts: JobFacts


def finish_run(settings: RunSettings, trainer: Trainer, outcome: Outcome) -> None:
    say("Building, checking and timing the model file")
    folder, data = trainer.folder, trainer.feed.data
    model = copy_of(trainer.model).cpu().eval()
    write_state(model, folder.weights)
    threads = torch.get_num_threads()
    whole = fold(capture(model, _example(data)))
    shrunk = shrink(whole)
    unpruned = whole if outcome.dense is None else fold(capture(outcome.dense, _example(data)))
    delivered = ModelFile(
        shrunk, data.named_classes, data.preprocess if data.normalisation_known else None
    )
    write_model(delivered, folder.model)
    dense_file = folder.model
    if outcome.dense is not None or unpruned.macs() != shrunk.macs() or settings.quantize != "none":
        dense_file = folder.dense_model
        write_model(replace(delivered, graph=unpruned), dense_file)
    engine = Engine(folder.model, threads)
    images, quantization = LabelledImages.of_run(data), None
    error = _check_engine(engine, model, images.probes(), folder)
    if settings.quantize == "int16":
        search, for_goal = outcome.facts.get("search"), "goal" in outcome.facts
        delivered, quantization = quantize(delivered, images, search, for_goal=for_goal)
        write_model(delivered, folder.model)
        engine = Engine(folder.model, threads)
    labels, found = data.test.labels.numpy(), images.predictions(engine, data.test)
    val = data.val.labels.numpy(), images.predictions(engine, data.val)
    before = None if outcome.dense is None else _dense_predictions(outcome.dense, trainer)
    if before is not None:
        write_versioned(folder.changes, changed_images(data, before, found))
    layers = weight_counts(trainer.weights, settings.removes_filters, whole, shrunk)
    total, kept = sum(each["weights"] for each in layers), sum(each["nonzero"] for each in layers)
    stages = stages_to(outcome.stage, outcome.facts.get("goal"))
    phases = [each["phase"] for each in trainer.history if each["stage"] in stages]
    int8, int8_error = dense_int8(
        ModelFile(unpruned, delivered.classes, delivered.preprocess), images
    )
    int8_accuracy = images.accuracy(onnx_runtime(int8, threads), data.test) if int8 else None
    result = Result(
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
        stage=outcome.stage,
        epochs=dict(Counter(phases)),
        train_seconds=sum(record["seconds"] for record in trainer.history),
        device=str(trainer.hardware.device),
        precision="bf16" if trainer.hardware.bf16 else "float32",
        data_notes=list(data.notes),
        macs=shrunk.macs(),
        dense_macs=unpruned.macs(),
        file_bytes=folder.model.stat().st_size,
        ignores_input=ignores_input(shrunk),
        dense_bytes=4 * sum(parameter.numel() for parameter in model.parameters()),
        prunable_weights=total,
        nonzero_weights=kept,
        sparsity=1 - kept / total,
        layers=layers,
        start_may_know_test=data.test_from_train
        and not data.unlabelled
        and _came_trained(settings, outcome, phases),
        logit_error=error,
        quantization=quantization,
        test_images=len(labels),
        test_accuracy=percent_right(labels, found),
        dense_test_accuracy=None if before is None else percent_right(labels, before),
        val_accuracy=percent_right(*val),
        at_chance=at_chance(*val) if labels.min() == labels.max() else at_chance(labels, found),
        by_class=class_table(data.classes, labels, found, before),
        copies=_copies(data, found),
        picture_check=check_pictures(engine, data, found),
        **compare(folder.model, dense_file, seconds=TIMING_SECONDS, int8=int8),
        int8_test_accuracy=int8_accuracy,
        int8_file_bytes=int8.ByteSize() if int8 else None,
        int8_error=int8_error,
        verdict={"level": "", "headline": "", "reasons": []},
    )
    for trial in result.search["trials"] if result.search else ():
        restore_state(model, read_state(folder.stage_weights(trial["stage"])))
        _measure_trial(trial, model, data, settings.quantize, dense_file)
    result.verdict = verdict(result)
    _voice_doubts(result)
    write_run_page(folder, result)
    write_versioned(folder.result, result.as_dict())


def dense_int8(dense: ModelFile, images: LabelledImages) -> tuple[ModelProto | None, str | None]:
    """The rival, or why there is none."""
    try:
        return static_int8(to_onnx(dense), images.calibration()), None
    except QuantizerError as error:
        return None, str(error)


def _came_trained(settings: RunSettings, outcome: Outcome, phases: list[str]) -> bool:
    """Elsewhere, that is: an earlier run of prunery held the same images out."""
    if settings.weights:
        return not Path(settings.weights).is_dir()
    return outcome.dense is not None and "dense" not in phases


def _voice_doubts(result: Result) -> None:
    """From Python, nothing prints the verdict."""
    for doubt in doubts(result):
        if doubt.level:
            warnings.warn(doubt.reason, PruneryWarning, 1)
        elif doubt in picture_doubts(result):
            say(doubt.reason)


def _example(data: Data) -> Tensor:
    return torch.zeros(1, *data.shape)


@torch.no_grad()
def _check_engine(engine: Engine, model: nn.Module, images: np.ndarray, folder: RunFolder) -> float:
    error = logit_error(engine(images), model(torch.from_numpy(images)).numpy())
    if not error <= LARGEST_LOGIT_ERROR:
        folder.model.unlink()
        raise PruneryError(
            f"The engine's logits differ from the trained model's by {error:.1e}, so no model file "
            f"was kept. The trained weights are safe in {folder.weights}. Please report this."
        )
    return error


def _dense_predictions(dense: nn.Module, trainer: Trainer) -> np.ndarray:
    if trainer.feed.data.unlabelled:
        return trainer.feed.data.test.labels.numpy()
    feed, alone = trainer.feed, Hardware(trainer.hardware.device)
    feed = Feed(feed.data, alone, feed.rank_batch, False, feed.normalise.layout)
    return feed.predict(dense, feed.data.test).numpy()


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


def _measure_trial(
    trial: Trial, model: nn.Module, data: Data, number: str, dense_file: Path
) -> None:
    example = torch.from_numpy(LabelledImages.of_run(data).probes())
    with tempfile.TemporaryDirectory() as scratch:
        # Only its size and time are wanted.
        with warnings.catch_warnings(action="ignore", category=PruneryWarning):
            path = save(model, example, Path(scratch, "trial"), data.classes, quantize=number)
        latency = compare(path, dense_file, seconds=TIMING_SECONDS / 3)["latency_ms"]["engine"]
        trial |= {"file_bytes": path.stat().st_size, "latency_ms": latency}
