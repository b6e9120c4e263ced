"""Accuracy, overall and by class, with its uncertainty."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
from scipy.special import bdtr, bdtrc

from prunery.runs.result import ClassRow

Z95 = 1.959964
# In points. No practical number of images resolves less.
_FINEST = 0.5
_COLLAPSE_POINTS = 10.0


def percent_right(labels: np.ndarray, found: np.ndarray) -> float:
    return 100 * int((labels == found).sum()) / len(labels)


def _luck(labels: np.ndarray, found: np.ndarray) -> float:
    """The share that these answers would get right if they were unrelated to the images."""
    size = 1 + max(labels.max(), found.max())
    if labels.min() == labels.max():
        # One class cannot show whether answers follow the images, only whether they beat a guess.
        return 1 / max(2, size)
    pairs = np.bincount(labels, minlength=size) @ np.bincount(found, minlength=size)
    return float(pairs) / len(labels) ** 2


def at_chance(labels: np.ndarray, found: np.ndarray) -> bool:
    """Whether answers this good are to be expected (5%) from ones unrelated to the images."""
    luck = _luck(labels, found)
    right = int((labels == found).sum())
    # With a handful of images even a perfect score is not significant, but it is no sign of chance.
    if right / len(labels) > (1 + luck) / 2:
        return False
    return right == 0 or bool(bdtrc(right - 1, len(labels), luck) > 0.05)


def has_collapsed(labels: np.ndarray, found: np.ndarray, before: np.ndarray | None) -> bool:
    """Whether it is at chance, or far below the answers `before` and nearer to chance than them."""
    if before is not None:
        was, now = percent_right(labels, before), percent_right(labels, found)
        if was - now > max(_COLLAPSE_POINTS, now - 100 * _luck(labels, found)):
            return True
    return at_chance(labels, found)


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


def class_scores(table: Sequence[ClassRow], column: str) -> dict[str, float]:
    """In percent, for the classes that have images. `column` counts the right answers."""
    rows = cast(Sequence[dict[str, Any]], table)
    return {row["name"]: 100 * row[column] / row["images"] for row in rows if row["images"]}


def balanced_accuracy(table: Sequence[ClassRow], column: str) -> float:
    return statistics.fmean(class_scores(table, column).values())


def class_drop(row: ClassRow) -> float:
    return 100 * (row["lost"] - row["gained"]) / row["images"]


def worst_class_drop(table: Sequence[ClassRow]) -> float:
    return max(class_drop(row) for row in table if row["images"])


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """95%, in percent."""
    centre = (correct + Z95**2 / 2) / (total + Z95**2)
    half = Z95 * math.sqrt(correct * (total - correct) / total + Z95**2 / 4) / (total + Z95**2)
    return 100 * max(0.0, centre - half), 100 * min(1.0, centre + half)


def score_interval(percent: float, total: int) -> tuple[float, float]:
    return wilson_interval(round(total * percent / 100), total)


def change_interval(lost: int, gained: int, total: int) -> tuple[float, float]:
    """95% for the change in points on the same images (Bonett and Price's adjusted interval)."""
    down, up = (lost + 1) / (total + 2), (gained + 1) / (total + 2)
    half = Z95 * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return 100 * max(-1.0, up - down - half), 100 * min(1.0, up - down + half)


def images_to_tell(variance: float, points: float, have: int) -> int:
    """How many give a 95% interval of so many points either way: more than we `have`, and round."""
    count = max(have + 1, math.ceil(variance * (100 * Z95 / max(points, _FINEST)) ** 2))
    unit = 10 ** max(0, len(str(count)) - 2)
    return -(-count // unit) * unit


class Change(NamedTuple):
    """Two models on the same images: how many only the first gets right, and only the second."""

    lost: int
    gained: int
    images: int

    @classmethod
    def of(cls, table: Sequence[ClassRow]) -> Self:
        counts = ((row["lost"], row["gained"], row["images"]) for row in table)
        return cls(*map(sum, zip(*counts, strict=True)))

    @property
    def drop(self) -> float:
        """In points, as are the others."""
        return 100 * (self.lost - self.gained) / self.images

    @property
    def least(self) -> float:
        return -change_interval(*self)[1]

    @property
    def most(self) -> float:
        return -change_interval(*self)[0]

    @property
    def error(self) -> float:
        return (self.most - self.least) / (2 * Z95)

    @property
    def words(self) -> str:
        return f"lost {self.drop:.1f} points" if self.drop > 0 else "lost nothing"

    def images_to_tell(self, limit: float) -> int:
        """How many would show on which side of `limit` the true loss lies, if it is as counted."""
        changed = (self.lost + self.gained + 2) / (self.images + 2)
        return images_to_tell(changed, abs(limit - self.drop), self.images)


def classes_that_paid(table: Sequence[ClassRow]) -> list[ClassRow]:
    """Those whose loss is beyond luck: an exact sign test, at 5% shared among the classes."""
    present = [row for row in table if row["images"]]
    paid = [
        r
        for r in present
        if r["lost"] and bdtr(r["gained"], r["lost"] + r["gained"], 0.5) < 0.05 / len(present)
    ]
    return sorted(paid, key=class_drop, reverse=True)
