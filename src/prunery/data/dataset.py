"""From whatever names a dataset to its three splits, as tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunery.data.classes import are_only_numbers, relabel
from prunery.data.drawing import draw
from prunery.data.history import History
from prunery.data.opening import open_source
from prunery.data.photo_store import PhotoStore
from prunery.data.selection import Source, image_hash
from prunery.data.split import Split, unit_scale
from prunery.data.torch_sets import torch_source
from prunery_runtime.errors import PruneryError
from prunery_runtime.images.preprocess import ImageShape, Preprocess


@dataclass(frozen=True)
class Data:
    train: Split
    val: Split
    test: Split
    classes: tuple[str, ...]
    shape: ImageShape
    preprocess: Preprocess
    normalisation_known: bool
    test_from_train: bool
    read_ahead: bool
    digest: str
    notes: tuple[str, ...] = ()
    # Then a run takes the dense model's answers for labels.
    unlabelled: bool = False
    val_from_train: bool = False
    # Nothing said how to normalise the images, so their own statistics do.
    self_normalised: bool = False
    # By a setting, by the model, or by the user's own Dataset.
    order_is_stated: bool = False
    # Of the run that the model comes from, if it comes from one.
    history: History | None = None
    balanced: bool = False
    # The model came trained, perhaps on the images that validation was drawn from.
    val_may_be_seen: bool = False

    @property
    def named_classes(self) -> tuple[str, ...] | None:
        """None if they only count a model's outputs, which any names may later be matched to."""
        return None if self.unlabelled and are_only_numbers(self.classes) else self.classes


def open_parts(
    parts: dict[str, Any],
    channels: int | None,
    size: tuple[int, int] | None,
    preprocess: Preprocess | None,
    classes: Iterable[str] = (),
    store: PhotoStore | None = None,
) -> Source:
    """`parts` has `train`, and perhaps `val` and `test`: all of them paths, or all torch's."""
    paths = [isinstance(part, str | Path) for part in parts.values()]
    if not any(paths):
        return torch_source(parts, channels, size, preprocess)
    if not all(paths):
        raise PruneryError("data, val and test must be all paths, or all Datasets or DataLoaders.")
    source = open_source(
        parts["train"], channels, size, preprocess, classes, needs_labels=False, store=store
    )
    for part in sorted(parts.keys() - {"train"}):
        other = open_source(
            parts[part],
            source.shape[0],
            source.shape[1:],
            preprocess,
            source.classes,
            needs_labels=not source.unlabelled,
            store=store,
        )
        if source.unlabelled and not other.unlabelled:
            raise PruneryError(
                f"{parts['train']} has no labels, so those of {parts[part]} cannot be used. "
                "Leave it out, and score the result on it with `prunery eval`."
            )
        split = getattr(other, part) or other.test or other.train
        splits: dict[str, Any] = {part: relabel(split, other.classes, source.classes)}
        source = replace(source, **splits, notes=source.notes + other.notes)
    return source


def prepare(
    source: Source,
    *,
    classes: tuple[str, ...] | None = None,
    preprocess: Preprocess | None = None,
    subset: int | None = None,
    memory_limit: int = 512,
    val_wanted: int = 0,
    val_from_test: bool = False,
    history: History | None = None,
) -> Data:
    """Draw the splits. Without `preprocess`, the training images give the normalisation."""
    drawn = draw(source, classes, subset, val_wanted, val_from_test, history)
    train, val, test, sample = map(Split.of, (*drawn.splits, drawn.sample))
    self_normalised = not (source.normalised_by or preprocess)
    preprocess = source.normalised_by or preprocess or _statistics(sample, source.shape)
    preprocess = replace(preprocess, **source.resizing)
    preprocess.check_channels(source.shape[0])
    fits = (len(train) + len(val) + len(test)) * math.prod(source.shape) <= memory_limit << 20
    on_demand = source.repeatable and not isinstance(train.source, torch.Tensor)
    if on_demand and fits:
        train, val, test = (_resident(split, source.shape) for split in (train, val, test))
    read_ahead = on_demand and not fits
    return Data(
        train,
        val,
        test,
        drawn.classes,
        source.shape,
        preprocess,
        source.normalisation_known,
        source.test is None and source.val is None,
        read_ahead,
        drawn.digest,
        drawn.notes,
        source.unlabelled,
        val_from_train=source.val is None and not val_from_test,
        self_normalised=self_normalised,
        order_is_stated=bool(classes) or not source.repeatable,
        history=history,
        balanced=source.balanced,
    )


def _statistics(sample: Split, shape: ImageShape) -> Preprocess:
    moments = torch.zeros((), dtype=torch.float64)
    for images in sample.chunks(shape):
        pixels = unit_scale(images).double()
        moments = moments + torch.stack([pixels, pixels**2]).mean((3, 4)).sum(1) / len(sample)
    mean, std = moments[0], (moments[1] - moments[0] ** 2).clamp(min=1e-6).sqrt()
    means, stds = (tuple(round(v, 4) for v in each.tolist()) for each in (mean, std))
    return Preprocess(means, stds)


def _resident(split: Split, shape: ImageShape) -> Split:
    images = torch.cat(list(split.chunks(shape)))
    originals, rows = split.originals, split.rows.tolist()
    files, hashes = (each and [each[row] for row in rows] for each in (split.files, split.hashes))
    original = originals and (lambda n: originals(rows[n]))
    return Split.whole(images, split.labels, files, original, hashes)


def find_copies(data: Data) -> dict[str, np.ndarray]:
    """For each pair of splits, which images of the first have an exact copy in the second."""
    splits = (data.train, data.val, data.test)
    # Images that are not in memory may be slow to decode, or be augmented as they are read.
    hashed = all(callable(split.source) and split.hashes for split in splits)
    train, val, test = (_hashes(split, data, hashed) for split in splits)
    return {
        "test_in_train": np.isin(test, train),
        "val_in_train": np.isin(val, train),
        "test_in_val": np.isin(test, val),
    }


def _hashes(split: Split, data: Data, hashed: bool) -> list[str]:
    if hashed and split.hashes:
        return [split.hashes[row] for row in split.rows.tolist()]
    return [image_hash(each) for chunk in split.chunks(data.shape) for each in chunk.numpy()]
