"""The runs of a sweep, keyed by their settings, with the dense runs that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prunery.data.dataset import check_dataset_name
from prunery.importers.models.build import check_arch
from prunery.runs.folder import RunFolder
from prunery.runs.identity import as_recorded, readings, run_name
from prunery.runs.settings.train import TrainSettings
from prunery.train.recipes.recipe import Recipe

# Arms that agree on these, as the grid gives them, start from the same dense model.
_DECIDES_THE_DENSE_MODEL = (
    "arch dataset pretrained pretrained_weights small_stem image_size mean std classes subset "
    "pixels balanced seed dense_epochs dense_lr dense_decay optimizer dense_optimizer val "
    "val_from_test"
).split()


@dataclass(frozen=True)
class Run:
    """`key` and `dense` are folders, relative to the sweep's."""

    key: str
    settings: TrainSettings | Recipe
    dense: str | None = None

    @property
    def is_dense(self) -> bool:
        return self.key.startswith("dense/")

    def settings_in(self, out: Path) -> TrainSettings | Recipe:
        return (
            replace(self.settings, weights=str(out / self.dense)) if self.dense else self.settings
        )


def plan_runs(cells: Sequence[TrainSettings | Recipe], out: Path) -> list[Run]:
    """Each dense run comes before its arms, and follows the protocol of the first of them."""
    for arch in {cell.arch for cell in cells}:
        check_arch(arch)
    for dataset in {cell.dataset for cell in cells}:
        check_dataset_name(dataset)
    runs: dict[str, Run] = {}
    dense_runs: dict[tuple[object, ...], Run] = {}
    for cell in cells:
        declared = cell.declared()
        start = tuple(
            cell.given.get(name) if declared[name].default is None else getattr(cell, name)
            for name in _DECIDES_THE_DENSE_MODEL
            if name in declared
        )
        plans = [_plan(each, (age, *start), dense_runs) for age, each in enumerate(readings(cell))]
        today = plans[0][-1].settings
        begun = (p for p in plans if as_recorded(RunFolder(out / p[-1].key), today, p[-1].settings))
        runs |= {run.key: run for run in next(begun, plans[0])}
    return list(runs.values())


def _plan(
    settings: TrainSettings | Recipe, start: tuple[object, ...], dense_runs: dict[Any, Run]
) -> list[Run]:
    """A cell's run, after its dense run if it needs one."""
    if not isinstance(settings, Recipe) or not settings.dense_epochs or settings.starts_trained:
        return [Run(f"runs/{run_name(settings, None)}", settings)]
    stage = settings.dense_stage()
    dense = dense_runs.setdefault(start, Run(f"dense/{run_name(stage)}", stage))
    settings = replace(settings, dense_epochs=0)
    return [dense, Run(f"runs/{run_name(settings, dense.key)}", settings, dense.key)]
