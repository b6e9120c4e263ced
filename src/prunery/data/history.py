"""Which images a model was trained, validated and tested on."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from prunery.data.selection import Selection

PARTS = ("train", "val", "test")
TRAIN, VAL, TEST, NEW = range(4)
Key = TypeVar("Key")


@dataclass(frozen=True)
class History:
    """The side of each image, by its hash and its file's name. Of two sides, the lower counts."""

    images: Mapping[tuple[str, str], int] = field(default_factory=dict)
    # Otherwise the model may have been trained on other images too.
    complete: bool = True

    def after(self, splits: Sequence[Selection]) -> "History":
        """The history once a run has had these three splits."""
        images = _lowest((i, side) for side, split in enumerate(splits) for i in _images(split))
        return self.joined(History(images, all(split.hashes is not None for split in splits)))

    def joined(self, other: "History") -> "History":
        images = _lowest([*self.images.items(), *other.images.items()])
        return History(images, self.complete and other.complete)

    def training_alone(self) -> "History":
        return replace(self, images={i: s for i, s in self.images.items() if s == TRAIN})

    def covers(self, split: Selection) -> bool:
        """Whether it can vouch for these images. Resaved under other names, none would be known."""
        return self.complete and bool((self.sides(split, by_name=True) != NEW).any())

    def sides(self, split: Selection, *, by_name: bool = False) -> np.ndarray:
        """With `by_name`, an unknown file that has a known one's name is taken for it, edited."""
        if split.hashes is None:
            return np.full(len(split), NEW)
        (hashes, names), images = self._index, _images(split)
        if by_name:
            hashes = _lowest((m, names.get(_stem(name), NEW)) for m, name in images) | hashes
        return np.array([hashes.get(m, NEW) for m, _ in images], int)

    @cached_property
    def _index(self) -> tuple[dict[str, int], dict[str, int]]:
        entries = self.images.items()
        return (
            _lowest((m, side) for (m, _), side in entries),
            _lowest((_stem(name), side) for (_, name), side in entries if name),
        )


def _images(split: Selection) -> list[tuple[str, str]]:
    if split.hashes is None:
        return []
    return [(split.hashes[r], split.files[r] if split.files else "") for r in split.rows.tolist()]


def _stem(name: str) -> str:
    return os.path.splitext(name)[0].replace(os.sep, "/")


def _lowest(pairs: Iterable[tuple[Key, int]]) -> dict[Key, int]:
    return dict(sorted(pairs, key=lambda pair: -pair[1]))
