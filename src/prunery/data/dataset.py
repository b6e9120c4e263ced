"""From whatever names a dataset to its three splits."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from prunery.data import named
from prunery.data.arrays import array_source, read_npz
from prunery.data.folders import PHOTO_SIZE, folder_source
from prunery.data.split import CHUNK, Source, Split, unit_scale
from prunery.data.torch_sets import torch_source
from prunery.errors import PruneryError, name_some, suggestion
from prunery.images.preprocess import ImageShape, Preprocess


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


def open_source(name: str | Path, channels: int | None, size: tuple[int, int] | None) -> Source:
    path = Path(name).expanduser()
    if str(name) in named.ARRAY_NAMES:
        return array_source(named.named_arrays(str(name)), channels, size)
    if str(name) == "imagenet":
        size = size or (PHOTO_SIZE, PHOTO_SIZE)
        return folder_source(named.imagenet_folder(), channels, size, check=False)
    if path.is_dir():
        return folder_source(path, channels, size)
    check_dataset_name(name)
    return array_source(read_npz(path), channels, size)


def check_dataset_name(name: str | Path) -> None:
    path = Path(name).expanduser()
    if str(name) in named.NAMES or path.exists():
        return
    beside = [str(each) for each in path.parent.glob("*")]
    raise PruneryError(
        f"There is no dataset {str(name)!r}: it is not a file, a folder, or one of "
        f"{', '.join(named.NAMES)}.{suggestion(str(name), [*named.NAMES, *beside])}"
    )


def open_parts(
    parts: dict[str, Any],
    channels: int | None,
    size: tuple[int, int] | None,
    preprocess: Preprocess | None,
) -> Source:
    """`parts` has `train`, and perhaps `val` and `test`: all of them paths, or all torch's."""
    paths = [isinstance(part, str | Path) for part in parts.values()]
    if not any(paths):
        return torch_source(parts, channels, size, preprocess)
    if not all(paths):
        raise PruneryError("data, val and test must be all paths, or all Datasets or DataLoaders.")
    source = open_source(parts["train"], channels, size)
    for part in parts.keys() - {"train"}:
        other = open_source(parts[part], source.shape[0], source.shape[1:])
        split = getattr(other, part) or other.test or other.train
        splits: dict[str, Any] = {part: relabel(split, other.classes, source.classes)}
        source = replace(source, **splits)
    return source


def relabel(split: Split, own: tuple[str, ...], wanted: tuple[str, ...]) -> Split:
    """Match classes by name. Classes that have only their numbers take the names in order."""
    numbered = tuple(map(str, range(len(own))))
    if own == numbered and len(own) <= len(wanted) and not set(own) & set(wanted):
        return split
    used = [own[label] for label in split.labels.unique().tolist()]
    if unknown := [name for name in used if name not in wanted]:
        raise PruneryError(
            f"The dataset has classes that the model lacks: {name_some(unknown)}. "
            f"The model's are {name_some(wanted, 12)}."
        )
    place = {name: number for number, name in enumerate(wanted)}
    return replace(split, labels=torch.tensor([place.get(name, 0) for name in own])[split.labels])


def three_splits(source: Source) -> tuple[Split, Split, Split]:
    """A missing split is a tenth of the training images, or half of the validation ones."""
    train, val, test = source.train, source.val, source.test
    if test is None and val is not None and len(val) > 1:
        # A model that arrives trained has seen the training images, so they cannot test it.
        test, val = val.divide(len(val) // 2)
    if test is None:
        test, train = train.divide(max(1, len(train) // 10))
    if val is None:
        val, train = train.divide(max(1, len(train) // 10))
    return train, val, test


def prepare(
    source: Source,
    *,
    classes: tuple[str, ...] | None = None,
    preprocess: Preprocess | None = None,
    subset: int | None = None,
    memory_limit: int = 512,
) -> Data:
    """Draw the splits. Without `preprocess`, the training images give the normalisation."""
    classes = classes or source.classes
    train, val, test = (relabel(s, source.classes, classes) for s in three_splits(source))
    if len(train) < 2:
        raise PruneryError("The dataset needs a training split of at least 4 images.")
    if len(classes) < 2:
        raise PruneryError(f"A classifier needs two classes or more; found {name_some(classes)}.")
    sample = train.divide(4 * CHUNK)[0]
    train = train.divide(subset)[0] if subset else train
    digest = _digest(source, (train, val, test), sample if source.repeatable else None)
    preprocess = source.normalised_by or preprocess or _statistics(sample)
    preprocess.check_channels(source.shape[0])
    fits = (len(train) + len(val) + len(test)) * math.prod(source.shape) <= memory_limit << 20
    on_demand = source.repeatable and not isinstance(train.source, torch.Tensor)
    if on_demand and fits:
        train, val, test = (_resident(split) for split in (train, val, test))
    read_ahead = on_demand and not fits
    known, drawn = source.normalisation_known, source.test is None and source.val is None
    return Data(
        train, val, test, classes, source.shape, preprocess, known, drawn, read_ahead, digest
    )


def _statistics(sample: Split) -> Preprocess:
    moments = torch.zeros((), dtype=torch.float64)
    for images, _ in sample.batches(torch.arange(len(sample)).split(32)):
        pixels = unit_scale(images).double()
        moments = moments + torch.stack([pixels, pixels**2]).mean((3, 4)).sum(1) / len(sample)
    mean, std = moments[0], (moments[1] - moments[0] ** 2).clamp(min=1e-6).sqrt()
    return Preprocess(*(tuple(round(v, 4) for v in each.tolist()) for each in (mean, std)))


def _digest(source: Source, splits: tuple[Split, ...], sample: Split | None) -> str:
    digest = hashlib.sha256(ascii((source.shape, source.classes)).encode())
    for split in splits:
        digest.update(split.labels.numpy().tobytes())
    if sample is not None:
        digest.update(sample.images(torch.arange(min(len(sample), 64))).numpy().tobytes())
    return digest.hexdigest()


def _resident(split: Split) -> Split:
    images = torch.cat([images for images, _ in split.batches()])
    return Split.whole(images, split.labels, [split.name(i) for i in range(len(split))])
