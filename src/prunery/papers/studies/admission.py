"""Finding runs, and admitting only those that did what their cell asked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from prunery.papers.sweeps.grid import Manifest
from prunery.runs.folder import RunFolder, runs_under
from prunery.runs.record import Record
from prunery.runs.report.compared_runs import is_fit_run
from prunery.runs.result import Result
from prunery.runs.settings.run import Start, removed_count
from prunery.train.recipes.recipe import Recipe, Unstructured
from prunery.train.recipes.registry import settings_for
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.errors import PruneryError


@dataclass(frozen=True)
class Admitted:
    settings: TrainSettings | Recipe
    result: Result


def admit_runs(folders: Sequence[Path]) -> tuple[list[Admitted], list[tuple[str, str]]]:
    """The runs that count, and each other one's name with the reason."""
    admitted, refused, seen = [], [], set()
    for root in folders:
        if not root.is_dir():
            raise PruneryError(f"There is no folder {root}.")
        manifest = Manifest(root)
        for key in _keys(root, manifest):
            try:
                run, dense = _read_run(root, key, manifest)
                identity = repr(
                    (run.settings.binding(), run.settings.dataset, run.result.dense_start)
                )
                reasons = list(mismatches(run, dense))
                if identity in seen:
                    reasons.append("it repeats another run")
            except PruneryError as error:
                reasons = [str(error)]
            except (KeyError, TypeError, OSError) as error:
                reasons = [f"its record is incomplete ({error})"]
            if reasons:
                refused.append((str(root / key), "; ".join(reasons)))
            else:
                admitted.append(run)
                seen.add(identity)
    if not admitted and not refused:
        where = ", ".join(map(str, folders))
        raise PruneryError(f"There are no runs of `train` or `prune` to study in {where}.")
    return admitted, refused


def _keys(root: Path, manifest: Manifest) -> list[str]:
    """What a sweep asked for, and any other run in the folder but a sweep's dense ones.

    A `fit` run chose its own settings, so it belongs to no cell.
    """
    runs = (run for run in runs_under(root) if not is_fit_run(run))
    found = sorted(run.path.relative_to(root).as_posix() for run in runs)
    others = [key for key in found if not (manifest.runs and key.startswith("dense/"))]
    return list(dict.fromkeys([*manifest.runs, *others]))


def _read_run(root: Path, key: str, manifest: Manifest) -> tuple[Admitted, Result | None]:
    folder = RunFolder(root / key)
    if not folder.finished:
        raise PruneryError(
            f"failed: {manifest.failures[key]}" if key in manifest.failures else "not finished"
        )
    record, cell = Record.read(folder), manifest.runs.get(key, {})
    # The run is held to what its cell gave. The rest followed its model and the defaults.
    planned = cell.get("settings", {})
    asked = {name: planned[name] for name in cell.get("given", planned)}
    settings = settings_for(record.command, record.values(folder) | asked).resolve(Start())
    dense = RunFolder(root / cell["dense"]).read_result() if cell.get("dense") else None
    return Admitted(settings, folder.read_result()), dense


def mismatches(run: Admitted, dense: Result | None) -> Iterator[str]:
    settings, result = run.settings, run.result
    # A collapse is a finding, and leaving it out would flatter its arm.
    if result.failure and not result.collapsed:
        yield f"failed: {result.failure}"
    if result.unlabelled:
        yield "it had no labels, so it has no accuracy"
    epochs = sum(count for phase, count in result.epochs.items() if phase != "dense")
    facts = {"seed": (result.seed, settings.seed), "arch": (result.arch, settings.arch)}
    if isinstance(settings, Recipe) or not settings.patience:
        facts["epochs"] = epochs, settings.epochs
    if isinstance(settings, Recipe):
        facts |= {name: (getattr(result, name), asked) for name, asked in settings.method().items()}
        if isinstance(settings, Unstructured) and settings.sparsity is not None:
            total = result.prunable_weights
            wanted = total - removed_count(total, settings.sparsity)
            facts[f"surviving weights at sparsity {settings.sparsity}"] = (
                result.nonzero_weights,
                wanted,
            )
        start = result.dense_start or {"digest": None, "verified": False}
        if not start["verified"]:
            yield "its dense start is not verified: it was at chance"
        if dense and dense.weights_digest != start["digest"]:
            yield "its dense start is not its seed's dense checkpoint"
    for name, (recorded, asked) in facts.items():
        if recorded != asked:
            yield f"{name}: recorded {recorded}, but its cell has {asked}"
