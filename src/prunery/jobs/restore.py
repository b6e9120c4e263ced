"""Handing back a finished run: what it has lost is built again, and nothing is trained."""

import hashlib
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from prunery.atomic import write_atomically
from prunery.deliver import save
from prunery.errors import PruneryError, PruneryWarning
from prunery.graph.model_file import read_model, write_model
from prunery.jobs.inputs import Inputs
from prunery.jobs.labelled import LabelledImages
from prunery.jobs.quantize import quantize
from prunery.models.weights import State, read_state, restore_state, state_digest
from prunery.reports.run_page import write_run_page
from prunery.runs.folder import RunFolder
from prunery.runs.record import Record
from prunery.runs.result import Result
from prunery.terminal import say


def note_model_digest(folder: RunFolder) -> None:
    """So that a change to the model file shows, even one that leaves it readable."""
    record = Record.read(folder)
    if record.checked:
        record.model_digest = _digest(folder.model)
        record.write(folder)


def restore(folder: RunFolder, inputs: Inputs) -> None:
    result = folder.read_result()
    own = _final_weights(folder.weights, result)
    stage = folder.stage_weights(result.stage)
    weights = own or _final_weights(stage, result)
    if not _model_is_whole(folder):
        if not weights:
            raise PruneryError(
                f"{folder.model} is lost or damaged, and so are the weights that it was built "
                "from. Choose another --out to train it again."
            )
        _make_way(folder.model)
        restore_state(inputs.model, weights)
        example = torch.zeros(1, *result.input_shape)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "float.prunery")
            model = read_model(save(inputs.model, example, path, result.classes, result.preprocess))
        if result.quantization:
            model, _ = quantize(model, LabelledImages.of_run(inputs.data), result.search)
        write_model(model, folder.model)
        note_model_digest(folder)
    if weights and not own:
        _make_way(folder.weights)
        write_atomically(folder.weights, stage.read_bytes())
    elif not weights:
        warnings.warn(f"{folder.weights} is lost or damaged.", PruneryWarning, stacklevel=2)
    if not folder.report.exists() or b"</html>" not in folder.report.read_bytes():
        say(f"Building {folder.report} again.")
        write_run_page(folder, result)


def _final_weights(path: Path, result: Result) -> State | None:
    with suppress(PruneryError):
        if state_digest(state := read_state(path)) == result.weights_digest:
            return state
    return None


def _model_is_whole(folder: RunFolder) -> bool:
    try:
        read_model(folder.model, keep_sparse=True)
    except PruneryError:
        return False
    return Record.read(folder).model_digest in (None, _digest(folder.model))


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _make_way(path: Path) -> None:
    say(f"Building {path} again.")
    if path.exists():
        aside = path.replace(path.with_name(f"{path.name}.{_digest(path)[:8]}"))
        say(f"The file that was there is not the run's own. It is kept as {aside}.")
