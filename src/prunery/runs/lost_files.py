"""What a finished run has lost, by a look that needs neither its data nor torch."""

import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path

from prunery.runs.folder import RunFolder
from prunery.runs.record import Record
from prunery.runs.result import Result, stages_to
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some
from prunery_runtime.graph.model_file import read_model


def had_dense_model(result: Result) -> bool:
    """Otherwise the delivered model is the dense one."""
    compared = result.dense_test_accuracy is not None
    return compared or result.dense_macs != result.macs or result.quantization is not None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def note_digests(folder: RunFolder, *models: Path) -> None:
    """So that a change to a model file shows, even one that leaves it readable."""
    record = Record.read(folder)
    record.model_digests |= {path.name: file_digest(path) for path in models if path.exists()}
    record.write(folder)


def lost_files(folder: RunFolder, result: Result) -> list[Path]:
    """Those that are gone or damaged. The report, which is made from them, is left out, and so
    are the model files of a run that failed."""
    checks: dict[Path, Callable[[], object]] = {
        folder.identity: lambda: Record.read(folder),
        folder.config: folder.config.exists,
        folder.model: lambda: _is_whole(folder, folder.model),
        folder.weights: folder.weights.exists,
        folder.dense_model: lambda: (
            not had_dense_model(result) or _is_whole(folder, folder.dense_model)
        ),
        folder.changes: lambda: (
            result.dense_test_accuracy is None or folder.read_changes() is not None
        ),
        folder.metrics: lambda: _has_every_epoch(folder, result),
    }
    if result.failure:
        for path in folder.model, folder.dense_model, folder.changes:
            del checks[path]
    return [path for path, check in checks.items() if not _passes(check)]


def warn_of_losses(folder: RunFolder, result: Result) -> None:
    if lost := lost_files(folder, result):
        cure = "The run's own command builds again what it can, without training."
        warnings.warn(
            f"In {folder.path}, lost or damaged: {name_some((p.name for p in lost), 7)}. "
            + (folder.cure_for_record if folder.identity in lost else cure),
            PruneryWarning,
            stacklevel=2,
        )


def _is_whole(folder: RunFolder, model: Path) -> object:
    """With no digest on record, a model file has only to be readable."""
    if recorded := _passes(lambda: Record.read(folder).model_digests.get(model.name)):
        return file_digest(model) == recorded
    return read_model(model, keep_sparse=True)


def _has_every_epoch(folder: RunFolder, result: Result) -> bool:
    with warnings.catch_warnings(action="ignore"):
        stages = [epoch["stage"] for epoch in folder.read_metrics()]
    own = stages_to(result.stage, result.goal)
    return sum(stage in own for stage in stages) >= sum(result.epochs.values())


def _passes(check: Callable[[], object]) -> object:
    try:
        return check()
    except (PruneryError, OSError):
        return False
