"""What a finished run has lost, by a look that needs neither its data nor torch. Such a run is
resumed like any other, and its finish writes every file again."""

import hashlib
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from prunery.runs.folder import RunFolder, read_versioned
from prunery.runs.record import Record
from prunery.runs.report.run_page import write_run_page
from prunery.runs.result import Result, stages_to
from prunery.terminal import say
from prunery_runtime.atomic import rename
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some
from prunery_runtime.graph.model_file import read_model


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def note_digests(folder: RunFolder, *models: Path) -> None:
    """So that a change to a model file shows, even one that leaves it readable."""
    record = Record.read(folder)
    record.model_digests |= {path.name: _digest(path) for path in models if path.exists()}
    record.write(folder)


def lost_files(folder: RunFolder, result: Result) -> list[Path]:
    """Those that are gone or damaged. The report, which is made from them, is left out, and so
    are the model files of a run that failed."""
    checks: dict[Path, Callable[[], object]] = {
        folder.identity: lambda: Record.read(folder),
        folder.config: folder.config.exists,
        folder.model: lambda: _is_whole(folder, folder.model),
        folder.weights: lambda: _is_whole(folder, folder.weights),
        folder.dense_model: lambda: (
            not result.has_dense_model or _is_whole(folder, folder.dense_model)
        ),
        folder.changes: lambda: (
            result.dense_test_accuracy is None or folder.read_changes() is not None
        ),
        folder.review: lambda: result.review is None or folder.read_review(),
        folder.metrics: lambda: _has_every_epoch(folder, result),
    }
    if result.failure:
        for path in folder.model, folder.dense_model, folder.changes, folder.review:
            del checks[path]
    return [path for path, check in checks.items() if not _passes(check)]


def warn_of_losses(folder: RunFolder, result: Result) -> None:
    if lost := lost_files(folder, result):
        cure = "The run's own command builds again what it can, without training."
        cure = folder.cure_for_record if folder.identity in lost else cure
        warnings.warn(f"{_in_words(folder, lost)} {cure}", PruneryWarning, stacklevel=2)


def reopen(folder: RunFolder) -> None:
    """Mark a finished run that has lost files as unfinished, if it can finish without training."""
    result = folder.read_result()
    if lost := lost_files(folder, result):
        problem = _in_words(folder, lost)
        if not (missing := _missing_sources(folder, result, lost)):
            say(f"{problem} The run is finished again from its stages.")
            set_aside(folder.result)
            return
        problem += (
            f" Building them again needs {name_some(missing)}. To train what is missing, delete "
            f"{folder.result} and give the command again."
        )
        if folder.model in lost:
            raise PruneryError(problem)
        warnings.warn(problem, PruneryWarning, stacklevel=2)
    if not (folder.report.exists() and b"</html>" in folder.report.read_bytes()):
        write_run_page(folder, result)


def require_candidates(folder: RunFolder, read_weights: Callable[[Path], object]) -> None:
    """Refuse to search on without the files of those that have been made."""
    if not (folder.finished or folder.goal.exists()):
        return
    cure = "The run cannot go on without that. Put it back from a copy, or choose another --out."
    if not folder.goal.exists():
        raise PruneryError(f"{_in_words(folder, [folder.goal])} {cure}")
    readers: dict[Path, Callable[[Path], object]] = {}
    for name, point in read_versioned(folder.goal, "points", cure=cure)["points"].items():
        if point["settled"]:
            readers[folder.stage_weights(name)] = read_weights
            if "fault" not in point:
                readers[folder.stage_model(name)] = partial(read_model, keep_sparse=True)
    if lost := [path for path, read in readers.items() if not _passes(partial(read, path))]:
        raise PruneryError(f"{_in_words(RunFolder(folder.stages), lost)} {cure}")


def clear_to_go_on(folder: RunFolder) -> None:
    """Make a run unfinished, to search on. What its stages can make again is deleted, but for its
    model, which is the best so far."""
    own = {*Record.read(folder).model_digests.values()}
    own |= {*map(_digest, folder.stages.glob("*.prunery"))}
    for path in folder.result, folder.checkpoint:
        path.unlink(missing_ok=True)
    for path in filter(Path.exists, (folder.model, folder.dense_model, folder.weights)):
        if _digest(path) not in own:
            set_aside(path)
        elif path != folder.model:
            path.unlink()


def set_aside(*paths: Path) -> None:
    """Before a run writes these again. One may be the user's own, or from another release."""
    for path in filter(Path.exists, paths):
        rename(path, _aside(path))


def drop_equal_copies(*paths: Path) -> None:
    """Of the files that were set aside, keep only those that differ from the new ones."""
    for path in paths:
        if path.exists():
            _aside(path).unlink(missing_ok=True)
        for kept in path.parent.glob(f"{path.name}.{'[0-9a-f]' * 8}"):
            say(f"An earlier {path.name} is kept as {kept}.")


def _in_words(folder: RunFolder, lost: list[Path]) -> str:
    return f"In {folder.path}, lost or damaged: {name_some((path.name for path in lost), 7)}."


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.{_digest(path)[:8]}")


def _missing_sources(folder: RunFolder, result: Result, lost: list[Path]) -> list[Path]:
    stages = stages_to(result.stage, result.goal) | {*_stage_of_each_epoch(folder)}
    if "dense" not in result.epochs:
        stages.remove("dense")
    sources = [folder.stage_weights(stage) for stage in sorted(stages)]
    if result.goal:
        sources.append(folder.goal)
    if folder.metrics in lost:
        sources.append(folder.checkpoint)
    return [path for path in sources if not path.exists()]


def _is_whole(folder: RunFolder, path: Path) -> object:
    """With no digest on record, a model file has only to be readable, and weights to be there."""
    if recorded := _passes(lambda: Record.read(folder).model_digests.get(path.name)):
        return _digest(path) == recorded
    return path.exists() if path == folder.weights else read_model(path, keep_sparse=True)


def _stage_of_each_epoch(folder: RunFolder) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        return [epoch["stage"] for epoch in folder.read_metrics()]


def _has_every_epoch(folder: RunFolder, result: Result) -> bool:
    own, stages = stages_to(result.stage, result.goal), _stage_of_each_epoch(folder)
    return sum(stage in own for stage in stages) >= sum(result.epochs.values())


def _passes(check: Callable[[], object]) -> object:
    try:
        return check()
    except (PruneryError, OSError):
        return False
