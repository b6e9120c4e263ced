"""Classifying files and folders of photos, of which some may be unreadable."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from prunery.data.tree import Tree
from prunery_runtime.engine.engine import Engine, Prediction
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some
from prunery_runtime.images.preprocess import Preprocess

_PHOTOS_AT_ONCE, _VALUES_AT_ONCE = 128, 1 << 22


@dataclass(frozen=True)
class Photo:
    """Once classified, it has either `answers`, the likeliest first, or a `fault`."""

    name: str
    answers: Sequence[Prediction] = ()
    fault: str | None = None


def find_photos(given: Sequence[str]) -> list[Photo]:
    """In the order given. A folder stands for the photos in it, at any depth."""
    photos: list[Photo] = []
    empty = []
    for name in given:
        is_folder = os.path.isdir(path := os.path.expanduser(name))
        photos += (found := _photos_in(Path(path)) if is_folder else [Photo(name)])
        if not found:
            empty.append(name)
    if empty:
        lack = f"There are no photos in {name_some(empty)}."
        if not photos:
            raise PruneryError(lack)
        warnings.warn(lack, PruneryWarning, 1)
    return photos


def _photos_in(folder: Path) -> list[Photo]:
    root, faults = folder.resolve(), dict[Path, str]()
    tree = Tree(root, faults)
    files = tree.images([root]).get(root, [])
    for note in tree.notes:
        warnings.warn(note, PruneryWarning, 1)
    names = {file: str(folder / tree.name(file)) for file in sorted([*files, *faults])}
    return [
        Photo(name, fault=faults[file].format(name) if file in faults else None)
        for file, name in names.items()
    ]


def classify(engine: Engine, photos: Sequence[Photo], top: int) -> Iterator[list[Photo]]:
    """Batch by batch, so that only one batch's pixels are in memory."""
    # Refuses a model that takes no pictures, before any photo is blamed for that.
    engine.rank([], top)
    preprocess, shape = engine.preprocess or Preprocess(), engine.input_shape

    def pixels_or_fault(photo: Photo) -> np.ndarray | str:
        try:
            return photo.fault or preprocess.fit(photo.name, shape)
        except PruneryError as error:
            return str(error) if photo.name in str(error) else f"{photo.name}: {error}"

    count = max(engine.threads, min(_PHOTOS_AT_ONCE, _VALUES_AT_ONCE // math.prod(shape)))
    with ThreadPoolExecutor(engine.threads) as pool:
        for start in range(0, len(photos), count):
            batch = photos[start : start + count]
            read = list(pool.map(pixels_or_fault, batch))
            pixels = [each for each in read if not isinstance(each, str)]
            ranked = iter(engine.rank_fitted(np.stack(pixels), top) if pixels else ())
            yield [
                replace(photo, fault=each)
                if isinstance(each, str)
                else replace(photo, answers=next(ranked))
                for photo, each in zip(batch, read, strict=True)
            ]
