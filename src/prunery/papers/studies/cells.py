"""Grouping runs into cells: one arm under one condition, over seeds."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from prunery.papers.studies.admission import Admitted
from prunery.train.recipes.training import TrainSettings

# Arms are only compared when they agree on these too.
_PROTOCOL = ("epochs", "subset", "image_size", "pretrained", "small_stem")
_CHANCE_MARGIN = 2.0


class Condition(NamedTuple):
    arch: str
    dataset: str
    criterion: str
    sparsity: float | None
    protocol: str = ""


@dataclass(frozen=True)
class Cell:
    """`arm` is the method, followed by whatever sets this variant of it apart."""

    condition: Condition
    method: str
    arm: str
    accuracies: dict[int, float]
    classes: int = 10
    weights: float = 0.0
    seconds: Sequence[float] = ()
    dense_accuracy: float | None = None

    @property
    def mean(self) -> float:
        return statistics.fmean(self.accuracies.values())

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.accuracies.values()) if len(self.accuracies) > 1 else None

    @property
    def at_chance(self) -> bool:
        return self.mean <= 100 / self.classes + _CHANCE_MARGIN


def group_cells(runs: Sequence[Admitted]) -> list[Cell]:
    protocols = _differences(
        [{name: getattr(run.settings, name) for name in _PROTOCOL} for run in runs]
    )
    datasets = {run.settings.dataset for run in runs}
    short_names = len({Path(each).name for each in datasets}) == len(datasets)
    by_method: dict[tuple[Condition, str], list[Admitted]] = defaultdict(list)
    for run, protocol in zip(runs, protocols, strict=True):
        settings = run.settings
        dataset = Path(settings.dataset).name if short_names else settings.dataset
        amount = run.result.criterion or "", getattr(settings, "sparsity", None)
        by_method[Condition(settings.arch, dataset, *amount, protocol), _method(run)].append(run)
    cells = []
    for (condition, method), alike in by_method.items():
        variants: dict[str, list[Admitted]] = defaultdict(list)
        labels = _differences([run.settings.binding() | {"seed": None} for run in alike])
        for run, label in zip(alike, labels, strict=True):
            if any(r.settings.seed == run.settings.seed for r in variants[label]):
                digest = run.result.dense_start["digest"] if run.result.dense_start else None
                label = f"{label} start={str(digest)[:6]}".strip()
            variants[label].append(run)
        cells += [_cell(condition, method, label, each) for label, each in variants.items()]
    return sorted(
        cells, key=lambda c: (*c.condition[:3], c.condition.protocol, c.condition.sparsity or 0)
    )


def _method(run: Admitted) -> str:
    if not isinstance(run.settings, TrainSettings):
        return run.settings.recipe
    parts = [*sorted(run.settings.regularize), run.settings.prune]
    return "+".join(part for part in parts if part != "none") or "baseline"


def _differences(settings: Sequence[dict[str, Any]]) -> list[str]:
    """For each, the settings on which they do not all agree."""
    varying = [
        name
        for name in (settings or [{}])[0]
        if any(s.get(name) != settings[0][name] for s in settings)
    ]
    return [" ".join(f"{name}={each.get(name)}" for name in varying) for each in settings]


def _cell(condition: Condition, method: str, variant: str, runs: list[Admitted]) -> Cell:
    results = [run.result for run in runs]
    dense = [r.dense_test_accuracy for r in results if r.dense_test_accuracy is not None]
    return Cell(
        condition,
        method,
        f"{method} {variant}".strip(),
        {result.seed: result.test_accuracy for result in results},
        len(results[0].classes),
        statistics.fmean(result.nonzero_weights for result in results),
        [result.train_seconds for result in results],
        statistics.fmean(dense) if dense else None,
    )
