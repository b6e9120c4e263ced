"""BaCP's analysis: margins over iterative pruning, their two parts, and the regimes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prunery.papers.bacp import Bacp, CrossEntropyOnly, Iterative
from prunery.papers.studies.cells import Cell

DAMAGED_BELOW, INTACT_ABOVE = 70.0, 85.0


@dataclass(frozen=True)
class Margin:
    baseline: Cell
    arm: Cell
    control: Cell | None

    @property
    def points(self) -> float:
        return self.arm.mean - self.baseline.mean

    @property
    def from_augmentation(self) -> float | None:
        return None if self.control is None else self.control.mean - self.baseline.mean

    @property
    def from_objective(self) -> float | None:
        return None if self.control is None else self.arm.mean - self.control.mean

    @property
    def at_chance(self) -> bool:
        return self.baseline.at_chance and self.arm.at_chance

    def held_out(self) -> tuple[float, float] | None:
        """The baseline on the first seed, and the margin on the others.

        An unlucky baseline would otherwise both pick the regime and swell the margin.
        """
        first, *others = sorted(self.baseline.accuracies)
        gaps = [
            self.arm.accuracies[s] - self.baseline.accuracies[s]
            for s in others
            if s in self.arm.accuracies
        ]
        return (self.baseline.accuracies[first], statistics.fmean(gaps)) if gaps else None


class Regime(NamedTuple):
    """Medians over cells; the win rate is in percent."""

    method: str
    name: str
    held_out: bool
    cells: int
    margin: float
    win_rate: float
    from_augmentation: float | None
    from_objective: float | None


def find_margins(cells: Sequence[Cell]) -> list[Margin]:
    """Every arm but the control, against the first baseline arm under the same condition."""
    firsts = {(cell.condition, cell.method): cell for cell in reversed(cells)}
    margins = []
    for cell in cells:
        baseline = firsts.get((cell.condition, Iterative.name))
        if baseline and cell.method not in (Iterative.name, CrossEntropyOnly.name):
            control = firsts.get((cell.condition, CrossEntropyOnly.name))
            margins.append(Margin(baseline, cell, control if cell.method == Bacp.name else None))
    return margins


def regime_of(baseline: float) -> str:
    if baseline < DAMAGED_BELOW:
        return "damaged"
    return "intact" if baseline > INTACT_ABOVE else "between"


def find_regimes(margins: Sequence[Margin]) -> list[Regime]:
    regimes = []
    for method in dict.fromkeys(margin.arm.method for margin in margins):
        counted = [m for m in margins if m.arm.method == method and not m.at_chance]
        for held_out in (False, True):
            pairs = [
                (m, m.held_out() if held_out else (m.baseline.mean, m.points)) for m in counted
            ]
            for name in ("damaged", "between", "intact", "all"):
                chosen = [(m, p[1]) for m, p in pairs if p and name in ("all", regime_of(p[0]))]
                if not chosen:
                    continue
                points = [each for _, each in chosen]
                split = [] if held_out else [m for m, _ in chosen]
                parts = (
                    _median([m.from_augmentation for m in split]),
                    _median([m.from_objective for m in split]),
                )
                wins = 100 * sum(each > 0 for each in points) / len(points)
                regimes.append(
                    Regime(
                        method, name, held_out, len(points), statistics.median(points), wins, *parts
                    )
                )
    return regimes


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
