"""The tables of a study."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from prunery.papers.studies.cells import Cell
from prunery.papers.studies.margins import DAMAGED_BELOW, INTACT_ABOVE, Margin, find_regimes
from prunery.papers.studies.published import REGIMES, published_accuracy
from prunery.papers.studies.tables import Entry, Table

_CONDITION = ("Model", "Dataset", "Criterion", "Sparsity", "Protocol", "Arm")
_PARTS = ("From augmentation", "From objective")


def study_tables(
    cells: Sequence[Cell], margins: Sequence[Margin], refused: Sequence[tuple[str, str]]
) -> list[Table]:
    return [
        Table(
            "cells",
            "Accuracy",
            "Test accuracy of the delivered model in percent: mean and sample standard deviation "
            "over seeds. Published figures are for the papers' full schedules.",
            (*_CONDITION, "Seeds", "Mean", "SD", "Surviving weights", "Dense", "Published"),
            [
                (
                    *c.condition,
                    c.arm,
                    len(c.accuracies),
                    c.mean,
                    c.deviation,
                    round(c.weights),
                    c.dense_accuracy,
                    published_accuracy(c),
                )
                for c in cells
            ],
        ),
        Table(
            "margins",
            "Margins over iterative pruning",
            "In points. For BaCP the margin splits into ce-only minus iterative (augmentation and "
            "learning rate) and BaCP minus ce-only (the objective).",
            (*_CONDITION, "Baseline", "Margin", *_PARTS),
            [
                (
                    *m.arm.condition,
                    m.arm.arm,
                    m.baseline.mean,
                    m.points,
                    m.from_augmentation,
                    m.from_objective,
                )
                for m in margins
            ],
        ),
        Table(
            "regimes",
            "Regimes",
            f"Damaged is a baseline under {DAMAGED_BELOW:.0f}%, and intact "
            f"over {INTACT_ABOVE:.0f}%. "
            "Held out: classed on the first seed, and measured on the others.",
            ("Method", "Regime", "Seeds", "Cells", "Median margin", "Won, %", *_PARTS),
            _regime_rows(margins),
        ),
        Table(
            "chance",
            "Cells at chance",
            "Both arms are within 2 points of chance, so these are left out of the regimes.",
            _CONDITION,
            [(*m.arm.condition, m.arm.arm) for m in margins if m.at_chance],
        ),
        Table(
            "time",
            "Wall time, in minutes",
            "Training and validation of one run. A shared dense run is not included.",
            ("Model", "Protocol", "Arm", "Runs", "Mean", "Total"),
            _time_rows(cells),
        ),
        Table(
            "refused", "Runs not admitted", "These count in no table.", ("Run", "Reason"), refused
        ),
    ]


def _regime_rows(margins: Sequence[Margin]) -> list[tuple[Entry, ...]]:
    rows: list[tuple[Entry, ...]] = []
    for r in find_regimes(margins):
        seeds = "held out" if r.held_out else "all"
        rows.append(
            (
                r.method,
                r.name,
                seeds,
                r.cells,
                r.margin,
                r.win_rate,
                r.from_augmentation,
                r.from_objective,
            )
        )
        if not r.held_out and (published := REGIMES.get((r.method, r.name))):
            rows.append((f"{r.method}, published", r.name, seeds, None, *published))
    return rows


def _time_rows(cells: Sequence[Cell]) -> list[tuple[Entry, ...]]:
    minutes: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for cell in cells:
        minutes[cell.condition.arch, cell.condition.protocol, cell.arm] += [
            s / 60 for s in cell.seconds
        ]
    return [(*key, len(each), statistics.fmean(each), sum(each)) for key, each in minutes.items()]
