"""Accuracy, overall and by class, with its uncertainty."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from scipy.special import bdtr, bdtrc

from prunery.runs.result import ClassRow

Z95 = 1.959964


def percent_right(labels: np.ndarray, found: np.ndarray) -> float:
    return 100 * int((labels == found).sum()) / len(labels)


def at_chance(labels: np.ndarray, found: np.ndarray) -> bool:
    """Whether answers this good are to be expected (5%) from ones unrelated to the images."""
    size = 1 + max(labels.max(), found.max())
    luck = float(np.bincount(labels, minlength=size) @ np.bincount(found, minlength=size))
    luck /= len(labels) ** 2
    if labels.min() == labels.max():
        # One class cannot show whether answers follow the images, only whether they beat a guess.
        luck = 1 / max(2, size)
    right = int((labels == found).sum())
    # With a handful of images even a perfect score is not significant, but it is no sign of chance.
    if right / len(labels) > (1 + luck) / 2:
        return False
    return right == 0 or bool(bdtrc(right - 1, len(labels), luck) > 0.05)


def class_table(
    classes: Sequence[str], labels: np.ndarray, found: np.ndarray, before: np.ndarray | None = None
) -> list[ClassRow]:
    right = found == labels
    columns = {"images": np.ones_like(right), "correct": right}
    if before is not None:
        was = before == labels
        columns |= {"dense_correct": was, "lost": was & ~right, "gained": right & ~was}
    counts = {
        key: np.bincount(labels[which], minlength=len(classes)) for key, which in columns.items()
    }
    return [
        cast(ClassRow, {"name": name} | {key: int(counts[key][n]) for key in counts})
        for n, name in enumerate(classes)
    ]


def class_drop(row: ClassRow) -> float:
    return 100 * (row["lost"] - row["gained"]) / row["images"]


def worst_class_drop(table: Sequence[ClassRow]) -> float:
    return max(class_drop(row) for row in table if row["images"])


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """95%, in percent."""
    centre = (correct + Z95**2 / 2) / (total + Z95**2)
    half = Z95 * math.sqrt(correct * (total - correct) / total + Z95**2 / 4) / (total + Z95**2)
    return 100 * max(0.0, centre - half), 100 * min(1.0, centre + half)


def change_interval(lost: int, gained: int, total: int) -> tuple[float, float]:
    """95% for the change in points on the same images (Bonett and Price's adjusted interval)."""
    down, up = (lost + 1) / (total + 2), (gained + 1) / (total + 2)
    half = Z95 * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return 100 * max(-1.0, up - down - half), 100 * min(1.0, up - down + half)


def classes_that_paid(table: Sequence[ClassRow]) -> list[ClassRow]:
    """Those whose loss is beyond luck: an exact sign test, at 5% shared among the classes."""
    present = [row for row in table if row["images"]]
    paid = [
        r
        for r in present
        if r["lost"] and bdtr(r["gained"], r["lost"] + r["gained"], 0.5) < 0.05 / len(present)
    ]
    return sorted(paid, key=class_drop, reverse=True)
