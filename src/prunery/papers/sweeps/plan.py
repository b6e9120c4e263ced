"""The runs of a sweep, keyed by what the grid gave them, with the dense runs that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from prunery.data.opening import check_dataset_name
from prunery.importers.models.build import check_arch
from prunery.papers.bacp import PaperArm
from prunery.runs.folder import RunFolder
from prunery.runs.limits import COST_SETTINGS
from prunery.runs.record import run_name, with_absolute_paths
from prunery.runs.settings.run import RunSettings, Start
from prunery.train.recipes.recipe import Recipe
from prunery.train.recipes.training import TrainSettings

# Arms that agree on these, as the grid gives them, start from the same dense model.
_DENSE_STAGE = "dense_epochs dense_lr dense_decay optimizer dense_optimizer".split()
_DECIDES_THE_DENSE_MODEL = (
    "arch dataset pretrained pretrained_weights small_stem image_size mean std classes subset "
    "pixels balanced seed val val_from_test"
).split() + _DENSE_STAGE
_ONLY_FOR_PRUNING = {"exclude", "quantize", "rescale"}
# With any of these, the dense stage has another default length and batch size.
_GOALS = ("goal", "board", "max_drop", "max_class_drop", *COST_SETTINGS.values())


@dataclass(frozen=True)
class DenseRun(TrainSettings):
    """The dense stage of `arm`, as a run of its own."""

    arm: Recipe = field(kw_only=True, compare=False, repr=False)

    def defaults(self) -> dict[str, Any]:
        # The sweep trains it first, whether or not the start has been trained on the task.
        stage = self.arm.resolve(replace(self.start, trained=False)).dense_stage()
        return {name: getattr(stage, name) for name in stage.declared()}


@dataclass(frozen=True)
class Run:
    """`key` and `dense` are folders, relative to the sweep's."""

    key: str
    request: TrainSettings | Recipe
    dense: str | None = None

    @property
    def is_dense(self) -> bool:
        return isinstance(self.request, DenseRun)

    @property
    def planned(self) -> dict[str, Any]:
        """The settings as far as can be told before the model is read."""
        return self.request.resolve(Start()).as_dict()

    def listing(self, out: Path) -> dict[str, Any]:
        state = {"key": self.key, "finished": RunFolder(out / self.key).finished}
        return state | {"dense": self.dense, "settings": self.planned}


def plan_runs(cells: Sequence[TrainSettings | Recipe]) -> list[Run]:
    """Each dense run comes before its arms, and follows the protocol of the first of them."""
    for arch in {cell.arch for cell in cells}:
        check_arch(arch)
    for dataset in {cell.dataset for cell in cells}:
        check_dataset_name(dataset)
    runs: list[Run] = []
    dense_runs: dict[tuple[object, ...], Run] = {}
    for cell in map(with_absolute_paths, cells):
        if not isinstance(cell, Recipe) or cell.dense_epochs == 0 or cell.starts_trained:
            runs.append(Run(f"runs/{run_name(cell)}", cell))
            continue
        start = tuple(getattr(cell, name) for name in _DECIDES_THE_DENSE_MODEL)
        dense = dense_runs.setdefault(start, _dense_run(cell))
        arm = Run(f"runs/{run_name(cell, dense.key)}", cell.fixing(dense_epochs=0), dense.key)
        runs += [dense, arm]
    return list({run.key: run for run in runs}.values())


def _dense_run(arm: Recipe) -> Run:
    """Its key leaves out what only pruning depends on, so that other grids share the run."""
    shared = RunSettings.declared().keys() - _ONLY_FOR_PRUNING
    request = DenseRun.request({n: getattr(arm, n) for n in shared if arm.has(n)}, arm=arm)
    names = [*_DENSE_STAGE, "batch_size", "augment", *([] if arm.dense_epochs else ["epochs"])]
    protocol = {name: arm.given[name] for name in names if arm.has(name)}
    goals = [name for name in _GOALS if arm.has(name)]
    return Run(f"dense/{run_name(request, protocol, goals, isinstance(arm, PaperArm))}", request)
