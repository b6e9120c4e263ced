"""Handing back a finished run: what it has lost is built again, by the steps that finished it."""

import warnings
from contextlib import suppress
from pathlib import Path

from torch import nn

from prunery.commands.inputs.gather import Inputs
from prunery.commands.run.changes import changed_images
from prunery.compress.build import build_for_run, unshrunk
from prunery.compress.labelled import LabelledImages
from prunery.importers.models.weights import read_state, restore_state, state_digest, write_state
from prunery.importers.models.working_copy import copy_of
from prunery.runs.folder import RunFolder, write_versioned
from prunery.runs.lost_files import file_digest, lost_files, note_digests
from prunery.runs.record import Record
from prunery.runs.report.run_page import write_run_page
from prunery.runs.result import Result
from prunery.terminal import say
from prunery.train.checkpoint import read_checkpoint
from prunery_runtime.atomic import rename, write_atomically
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.graph.model_file import encode_model


def restore(folder: RunFolder, inputs: Inputs) -> None:
    result = folder.read_result()
    lost = lost_files(folder, result)
    trained = _with_weights(inputs, folder.weights, result.weights_digest)
    if trained is None:
        trained = _with_weights(inputs, folder.stage_weights(result.stage), result.weights_digest)
        if trained is not None:
            write_state(trained, _make_way(folder.weights))
        elif folder.model not in lost and not result.failure:
            _warn_of_no_source(folder.weights)
    if folder.model in lost:
        _put_model(folder, folder.model, _model_again(folder, result, inputs, trained))
    if folder.dense_model in lost and (dense := _dense(folder, result, inputs, trained)):
        _put_model(folder, folder.dense_model, encode_model(unshrunk(dense, inputs.data)))
    if folder.changes in lost and folder.dense_model not in lost_files(folder, result):
        images = LabelledImages.of_run(inputs.data)
        engines = (Engine(path, images.threads) for path in (folder.dense_model, folder.model))
        before, after = (images.predictions(engine, images.test) for engine in engines)
        write_versioned(_make_way(folder.changes), changed_images(inputs.data, before, after))
    with suppress(PruneryError):
        if folder.metrics in lost and (saved := read_checkpoint(folder.checkpoint)):
            _make_way(folder.metrics)
            folder.write_metrics(saved["history"])
    left = lost_files(folder, result) if lost else []
    for path in (folder.dense_model, folder.changes, folder.metrics):
        if path in left:
            _warn_of_no_source(path)
    # `prunery report` may have written the page while these were lost.
    stale = {folder.changes, folder.metrics} & {*lost} - {*left}
    if stale or not folder.report.exists() or b"</html>" not in folder.report.read_bytes():
        say(f"Building {folder.report} again.")
        write_run_page(folder, result)


def _model_again(
    folder: RunFolder, result: Result, inputs: Inputs, trained: nn.Module | None
) -> bytes:
    judged, digests = folder.stage_model(result.stage), Record.read(folder).model_digests
    if judged.is_file() and file_digest(judged) == digests.get(folder.model.name):
        # Another release may quantise otherwise, and past the budget.
        return judged.read_bytes()
    if trained is None:
        raise PruneryError(
            f"{folder.model} is lost or damaged, and so are the weights that it was built from. "
            "Choose another --out to train it again."
        )
    built = build_for_run(trained, inputs.data, int16=result.quantization is not None)
    if built.refusal:
        raise built.refusal
    return encode_model(built.model)


def _dense(
    folder: RunFolder, result: Result, inputs: Inputs, trained: nn.Module | None
) -> nn.Module | None:
    """A `train` run has no dense start: its own weights, unshrunk, are the dense model."""
    if not (start := result.dense_start):
        return trained
    if start["digest"] == inputs.digests["weights"]:
        return inputs.model
    return _with_weights(inputs, folder.stage_weights("dense"), start["digest"])


def _with_weights(inputs: Inputs, path: Path, digest: str | None) -> nn.Module | None:
    """The run's model with this file's weights, if they are the ones that the run recorded."""
    with suppress(PruneryError):
        if state_digest(weights := read_state(path)) == digest:
            restore_state(model := copy_of(inputs.model), weights)
            return model
    return None


def _put_model(folder: RunFolder, path: Path, content: bytes) -> None:
    write_atomically(_make_way(path), content)
    note_digests(folder, path)


def _make_way(path: Path) -> Path:
    say(f"Building {path} again.")
    if path.exists():
        aside = rename(path, path.with_name(f"{path.name}.{file_digest(path)[:8]}"))
        say(f"The file that was there is not the run's own. It is kept as {aside}.")
    return path


def _warn_of_no_source(path: Path) -> None:
    message = f"{path} is lost or damaged, and so is what it was built from."
    warnings.warn(message, PruneryWarning, stacklevel=2)
