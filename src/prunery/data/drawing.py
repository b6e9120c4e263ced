"""A run's three splits, in its order of classes, and the digest that identifies them."""

import hashlib
from typing import NamedTuple

import numpy as np

from prunery.data.classes import relabel
from prunery.data.held_out import Splits, three_splits
from prunery.data.history import History
from prunery.data.selection import CHUNK, Selection, Source
from prunery_runtime.errors import PruneryError, name_some


class Drawn(NamedTuple):
    splits: Splits
    classes: tuple[str, ...]
    # Of the training images, whatever subset of them is trained on.
    sample: Selection
    digest: str
    notes: tuple[str, ...]


def draw(
    source: Source,
    classes: tuple[str, ...] | None,
    subset: int | None,
    val_wanted: int,
    val_from_test: bool,
    history: History | None = None,
) -> Drawn:
    by_name = source.names and {*(classes or source.names)} & {*source.names}
    own = source.names if by_name else source.classes
    classes = classes or own
    notes = [*source.notes]
    train, val, test = three_splits(
        source, val_wanted, history, val_from_test=val_from_test, notes=notes
    )
    if not source.unlabelled:
        train, val, test = (relabel(split, own, classes) for split in (train, val, test))
    if len(classes) == 1 or not (classes or source.unlabelled):
        raise PruneryError(f"A classifier needs two classes or more; found {name_some(classes)}.")
    if len(train) < 2 or not (val and test):
        seen = " Those that the model was trained on cannot be held out." if history else ""
        raise PruneryError(
            f"The dataset has too few different images: {len(train):,} to train on, {len(val):,} "
            f"to validate on and {len(test):,} to test on. It needs 2, 1 and 1.{seen} Add more."
        )
    sample = train.divide(4 * CHUNK)[0]
    train = train.divide(subset)[0] if subset else train
    splits = Splits(train, val, test)
    return Drawn(splits, classes, sample, _digest(source, splits, sample), tuple(notes))


def _digest(source: Source, splits: Splits, sample: Selection) -> str:
    digest = hashlib.sha256(ascii((source.shape, source.classes)).encode())
    for split in splits:
        digest.update(np.asarray(split.labels).tobytes())
    if source.repeatable:
        for images in sample.select(np.arange(min(len(sample), 64))).chunks(source.shape):
            digest.update(np.asarray(images).tobytes())
    return digest.hexdigest()
