"""The runs of a sweep, keyed by their settings, with the dense runs that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prunery.data.dataset import check_dataset_name
from prunery.jobs.runner import with_absolute_paths
from prunery.models.build import check_arch
from prunery.runs.claim import run_name
from prunery.settings.prune import PruneSettings
from prunery.settings.train import TrainSettings

# Arms that agree on these, as the grid gives them, start from the same dense model.
_DECIDES_THE_DENSE_MODEL = (
    "arch dataset pretrained pretrained_weights small_stem image_size mean std classes subset "
    "balanced seed dense_epochs dense_lr dense_decay"
).split()


@dataclass(frozen=True)
class Run:
    """`key` and `dense` are folders, relative to the sweep's."""

    key: str
    settings: TrainSettings | PruneSettings
    dense: str | None = None

    @property
    def is_dense(self) -> bool:
        return self.key.startswith("dense/")

    def settings_in(self, out: Path) -> TrainSettings | PruneSettings:
        return (
            replace(self.settings, weights=str(out / self.dense)) if self.dense else self.settings
        )


def plan_runs(cells: Sequence[TrainSettings | PruneSettings]) -> list[Run]:
    """Each dense run comes before its arms, and follows the protocol of the first of them."""
    for arch in {cell.arch for cell in cells}:
        check_arch(arch)
    for dataset in {cell.dataset for cell in cells}:
        check_dataset_name(dataset)
    runs: dict[str, Run] = {}
    dense_runs: dict[tuple[object, ...], Run] = {}
    for cell in cells:
        settings, dense = with_absolute_paths(cell.resolved()), None
        if isinstance(settings, PruneSettings) and settings.dense_epochs and not settings.weights:
            stage = settings.dense_stage()
            shared = dense_runs.setdefault(
                tuple(getattr(cell, name) for name in _DECIDES_THE_DENSE_MODEL),
                Run(f"dense/{run_name(stage)}", stage),
            )
            dense, runs[shared.key] = shared.key, shared
            settings = replace(settings, dense_epochs=0)
        key = f"runs/{run_name(settings, dense)}"
        runs[key] = Run(key, settings, dense)
    return list(runs.values())
