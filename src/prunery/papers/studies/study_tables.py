"""The tables of a study, with the two papers' own figures beside ours."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from prunery.papers.studies.cells import Cell
from prunery.papers.studies.margins import DAMAGED_BELOW, INTACT_ABOVE, Margin, find_regimes
from prunery.papers.studies.tables import Entry, Table

_CONDITION = ("Model", "Dataset", "Criterion", "Sparsity", "Protocol", "Arm")
_PARTS = ("From augmentation", "From objective")
# Vu, Wen and Nehoran, "How Not to Give a FLOP": CIFAR-10, 200 epochs, rate 0.9, one run each.
_SOFT_FILTER_DEPTHS = (20, 32, 44, 56, 110)
_SOFT_FILTER = {
    "baseline": (91.63, 92.11, 92.54, 92.49, 92.58),
    "mixup": (92.67, 93.39, 94.16, 94.15, 94.71),
    "cutout": (91.81, 93.48, 93.60, 93.86, 93.95),
    "soft_filter": (91.47, 91.40, 92.23, 91.42, 91.88),
    "mixup+soft_filter": (91.94, 93.06, 93.12, 93.80, 93.04),
    "cutout+soft_filter": (92.87, 93.28, 94.12, 94.52, 94.57),
}
_ACCURACY: dict[tuple[str, float | None, str], float] = {
    (f"resnet{depth}", None, method): accuracy
    for method, row in _SOFT_FILTER.items()
    for depth, accuracy in zip(_SOFT_FILTER_DEPTHS, row, strict=True)
}
# BaCP's authors' repository: CIFAR-10, magnitude.
_ACCURACY |= {
    ("resnet34", 0.95, "iterative"): 91.44,
    ("resnet34", 0.999, "iterative"): 76.32,
    ("resnet34", 0.999, "bacp"): 81.65,
    ("resnet50", 0.999, "bacp"): 79.94,
    ("mobilenet_v2", 0.99, "iterative"): 85.61,
    ("mobilenet_v2", 0.99, "bacp"): 80.81,
}
# Median margin, win rate, and the margin's parts from augmentation and from the objective.
_REGIMES = {
    ("bacp", "damaged"): (4.76, 91.0, 6.62, 0.77),
    ("bacp", "intact"): (0.01, 50.0, -2.08, 1.15),
}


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
            "refused",
            "Runs not admitted to the study",
            "These count in none of its tables.",
            ("Run", "Reason"),
            refused,
        ),
    ]


def _regime_rows(margins: Sequence[Margin]) -> list[tuple[Entry, ...]]:
    rows: list[tuple[Entry, ...]] = []
    for method, name, held_out, *figures in find_regimes(margins):
        rows.append((method, name, "held out" if held_out else "all", *figures))
        if not held_out and (published := _REGIMES.get((method, name))):
            rows.append((f"{method}, published", name, "all", None, *published))
    return rows


def _time_rows(cells: Sequence[Cell]) -> list[tuple[Entry, ...]]:
    minutes: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for cell in cells:
        minutes[cell.condition.arch, cell.condition.protocol, cell.arm] += [
            s / 60 for s in cell.seconds
        ]
    return [(*key, len(each), statistics.fmean(each), sum(each)) for key, each in minutes.items()]


def published_accuracy(cell: Cell) -> float | None:
    arch, dataset, criterion, sparsity, _ = cell.condition
    if dataset.removesuffix(".npz") != "cifar10" or criterion not in ("", "magnitude"):
        return None
    return _ACCURACY.get((arch.removeprefix("torchvision:"), sparsity, cell.method))
