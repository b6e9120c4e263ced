"""Handing back a finished run: what it has lost is built again, and nothing is trained."""

import hashlib
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from prunery.commands.inputs.gather import Inputs
from prunery.commands.run.changes import changed_images
from prunery.compress.deliver import save
from prunery.compress.labelled import LabelledImages
from prunery.compress.quantize import quantize
from prunery.importers.capture.capture import capture
from prunery.importers.models.weights import State, read_state, restore_state, state_digest
from prunery.importers.models.working_copy import copy_of
from prunery.runs.folder import RunFolder, write_versioned
from prunery.runs.losses import had_dense_model, lost_files
from prunery.runs.record import Record
from prunery.runs.report.run_page import write_run_page
from prunery.runs.result import Result
from prunery.terminal import say
from prunery.train.checkpoint import read_checkpoint
from prunery_runtime.atomic import rename, write_atomically
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model


def note_digests(folder: RunFolder, *models: Path) -> None:
    """So that a change to a model file shows, even one that leaves it readable."""
    record = Record.read(folder)
    if record.checked:
        record.model_digests |= {path.name: _digest(path) for path in models if path.exists()}
        record.write(folder)


def restore(folder: RunFolder, inputs: Inputs) -> None:
    result = folder.read_result()
    lost, weights = lost_files(folder, result), _restore_weights(folder, result)
    if not result.failure:
        _restore_models(folder, result, inputs, weights)
    if folder.changes in lost:
        _restore_changes(folder, inputs)
    if folder.metrics in lost:
        _restore_metrics(folder)
    # `prunery report` may have written the page while these were lost.
    stale = {folder.changes, folder.metrics} & {*lost} - {*lost_files(folder, result)}
    if stale or not folder.report.exists() or b"</html>" not in folder.report.read_bytes():
        say(f"Building {folder.report} again.")
        write_run_page(folder, result)


def _restore_models(
    folder: RunFolder, result: Result, inputs: Inputs, weights: State | None
) -> None:
    if not _is_whole(folder, folder.model):
        if not weights:
            raise PruneryError(
                f"{folder.model} is lost or damaged, and so are the weights that it was built "
                "from. Choose another --out to train it again."
            )
        _restore_model(folder, result, _holding(inputs, weights), inputs)
    elif not weights:
        _give_up(folder.weights)
    if had_dense_model(result) and not _is_whole(folder, folder.dense_model):
        _restore_dense_model(folder, result, inputs, weights)


def _restore_weights(folder: RunFolder, result: Result) -> State | None:
    if weights := _state_with_digest(folder.weights, result.weights_digest):
        return weights
    stage = folder.stage_weights(result.stage)
    if weights := _state_with_digest(stage, result.weights_digest):
        _make_way(folder.weights)
        write_atomically(folder.weights, stage.read_bytes())
    return weights


def _restore_model(folder: RunFolder, result: Result, trained: nn.Module, inputs: Inputs) -> None:
    judged = folder.stage_model(result.stage)
    recorded = Record.read(folder).model_digests.get(folder.model.name)
    if judged.is_file() and _digest(judged) == recorded:
        # Another release may quantise otherwise, and past the budget.
        _make_way(folder.model)
        write_atomically(folder.model, judged.read_bytes())
        return
    example = torch.zeros(1, *result.input_shape)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "float.prunery")
        model = read_model(
            save(trained, example, path, inputs.data.named_classes, result.preprocess)
        )
    if result.quantization:
        model, _ = quantize(model, LabelledImages.of_run(inputs.data))
    _replace_model(folder, folder.model, model)


def _restore_dense_model(
    folder: RunFolder, result: Result, inputs: Inputs, weights: State | None
) -> None:
    """A `train` run has no dense start: its own weights, unshrunk, are the dense model."""
    if start := result.dense_start:
        weights = _state_with_digest(folder.stage_weights("dense"), start["digest"])
        if start["digest"] == inputs.digests["weights"]:
            weights = inputs.model.state_dict()
    if not weights:
        _give_up(folder.dense_model)
        return
    graph = fold(capture(_holding(inputs, weights), torch.zeros(1, *result.input_shape)))
    delivered = read_model(folder.model, keep_sparse=True)
    dense = ModelFile(graph, delivered.classes, delivered.preprocess)
    _replace_model(folder, folder.dense_model, dense)


def _restore_changes(folder: RunFolder, inputs: Inputs) -> None:
    if not _is_whole(folder, folder.dense_model):
        _give_up(folder.changes)
        return
    images = LabelledImages.of_run(inputs.data)
    before, after = (
        images.predictions(Engine(path, torch.get_num_threads()), images.test)
        for path in (folder.dense_model, folder.model)
    )
    _make_way(folder.changes)
    write_versioned(folder.changes, changed_images(inputs.data, before, after))


def _restore_metrics(folder: RunFolder) -> None:
    with suppress(PruneryError):
        if saved := read_checkpoint(folder.checkpoint):
            _make_way(folder.metrics)
            folder.write_metrics(saved["history"])
            return
    _give_up(folder.metrics)


def _holding(inputs: Inputs, weights: State) -> nn.Module:
    model = copy_of(inputs.model).eval()
    restore_state(model, weights)
    return model


def _state_with_digest(path: Path, digest: str | None) -> State | None:
    with suppress(PruneryError):
        if state_digest(state := read_state(path)) == digest:
            return state
    return None


def _is_whole(folder: RunFolder, path: Path) -> bool:
    try:
        read_model(path, keep_sparse=True)
    except PruneryError:
        return False
    return Record.read(folder).model_digests.get(path.name) in (None, _digest(path))


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _replace_model(folder: RunFolder, path: Path, model: ModelFile) -> None:
    _make_way(path)
    write_model(model, path)
    note_digests(folder, path)


def _make_way(path: Path) -> None:
    say(f"Building {path} again.")
    if path.exists():
        aside = rename(path, path.with_name(f"{path.name}.{_digest(path)[:8]}"))
        say(f"The file that was there is not the run's own. It is kept as {aside}.")


def _give_up(path: Path) -> None:
    message = f"{path} is lost or damaged, and so is what it was built from."
    warnings.warn(message, PruneryWarning, stacklevel=2)
