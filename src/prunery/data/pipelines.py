"""What a user's Dataset does to its pictures, so that `predict` can do the same."""

import bisect
import copy
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch.utils import data as torch_data

from prunery.data.names import has_image_suffix
from prunery.data.selection import Originals
from prunery.data.split import Split, unit_scale
from prunery_runtime.errors import PruneryError
from prunery_runtime.images.decode import decode
from prunery_runtime.images.preprocess import RESAMPLINGS, ImageShape, Preprocess

_PICTURES_COMPARED = 32
# A quarter of one of 255 levels, on average.
SAME_PIXELS = 1e-3


def inherited(dataset: Any, attribute: str) -> Any:
    """An attribute of a dataset, looked up through the loaders and subsets around it."""
    while dataset is not None and not hasattr(dataset, attribute):
        dataset = getattr(dataset, "dataset", None)
    return getattr(dataset, attribute, None)


def _steps(dataset: Any) -> Iterator[Any]:
    def flat(step: Any) -> Iterator[Any]:
        if type(step).__name__ in ("Compose", "Sequential"):
            for inner in getattr(step, "transforms", step):
                yield from flat(inner)
        else:
            yield step

    joined = inherited(dataset, "datasets")
    if isinstance(joined, list) and joined:
        return _steps(joined[0])
    return flat(inherited(dataset, "transform") or inherited(dataset, "transforms"))


def declared_normalisation(dataset: Any) -> Preprocess | None:
    for step in _steps(dataset):
        # The second is what torchvision's `weights.transforms()` gives.
        if type(step).__name__ in ("Normalize", "ImageClassification"):
            return Preprocess(step.mean, step.std)
    return None


def _declared_resizing(dataset: Any, shape: ImageShape) -> dict[str, Any] | None:
    """A Resize, a Resize and a CenterCrop, or nothing that is plain to read."""
    steps = {type(step).__name__: step for step in _steps(dataset)}
    step = steps.get("Resize") or steps.get("ImageClassification")
    size = getattr(step, "size", None) or getattr(step, "resize_size", None)
    cropped = {"CenterCrop", "ImageClassification"} & steps.keys()
    if size is None or not (cropped or tuple(np.atleast_1d(size)) == shape[1:]):
        return None
    resample = str(getattr(getattr(step, "interpolation", None), "value", None))
    other = resample in RESAMPLINGS and resample != "bilinear"
    return {"resize": size, "resample": resample if other else None}


def resizing(dataset: Any, split: Split, shape: ImageShape) -> dict[str, Any]:
    """The fields of Preprocess that give the Dataset's pixels: the defaults, if they do."""
    declared = _declared_resizing(dataset, shape)
    if split.originals is None or shape[0] not in (1, 3):
        return declared or {}
    squashed = [{"resize": shape[1:], "resample": way} for way in (None, "bicubic", "nearest")]
    ways: list[dict[str, Any]] = [
        {"resize": None, "resample": None},
        *([] if declared else squashed),
    ]
    positions, errors = split.spread(_PICTURES_COMPARED), np.zeros(len(ways))
    for position in positions:
        wanted = unit_scale(split.images(position[None]))[0].numpy()
        try:
            picture = decode(split.originals(int(split.rows[position])))
        except PruneryError:
            return declared or {}
        fitted = (Preprocess(**way).fit(picture, shape) / 255 for way in ways)
        errors += [np.abs(each - wanted).mean() / len(positions) for each in fitted]
    if errors[0] < SAME_PIXELS:
        return ways[0]
    return declared or (ways[int(errors.argmin())] if errors.min() < errors[0] / 2 else {})


def originals(dataset: Any) -> Originals | None:
    """Each row's file if the Dataset lists its files, else its picture before any transform."""
    if isinstance(dataset, torch_data.Subset):
        whole = originals(dataset.dataset)
        return whole and (lambda row: whole(int(dataset.indices[row])))
    if isinstance(dataset, torch_data.ConcatDataset):
        parts = [part for each in dataset.datasets if (part := originals(each))]
        starts = [0, *dataset.cumulative_sizes]

        def original(row: int) -> Any:
            part = bisect.bisect_right(starts, row) - 1
            return parts[part](row - starts[part])

        return original if len(parts) == len(dataset.datasets) else None
    for held in getattr(dataset, "__dict__", {}).values():
        if isinstance(held, list | tuple) and len(held) == len(dataset) and _file(held[0]):
            return lambda row: _file(held[row]) or ""
    bare = _untransformed(dataset)
    return None if bare is None else lambda row: bare[row][0]


def _file(entry: Any) -> str | None:
    path = entry[0] if isinstance(entry, list | tuple) and entry else entry
    named = isinstance(path, str | os.PathLike) and has_image_suffix(path)
    return str(path) if named and os.path.isfile(path) else None


def _untransformed(dataset: Any) -> Any:
    try:
        bare = copy.copy(dataset)
        for name in ("transform", "transforms"):
            if getattr(bare, name, None) is not None:
                setattr(bare, name, lambda picture: picture)
        picture = bare[0][0]
    except Exception:  # The user's class was never written for this, and may fail in any way.
        return None
    is_pixels = isinstance(picture, np.ndarray) and picture.dtype == np.uint8
    return bare if is_pixels or isinstance(picture, Image.Image) else None
