"""Gathering a run's images, at the size and normalisation that its model takes."""

from pathlib import Path
from typing import Any

from prunery.data.dataset import Data, open_parts, prepare
from prunery.images.preprocess import Preprocess
from prunery.runs.folder import RunFolder
from prunery.settings.run import RunSettings


def load_data(
    settings: RunSettings, given: dict[str, Any], channels: int | None, library: Preprocess | None
) -> Data:
    """`channels` is what the model takes, and `library` its library's normalisation of colour."""
    preprocess = Preprocess(settings.mean, settings.std) if settings.mean and settings.std else None
    size = (settings.image_size,) * 2 if settings.image_size else None
    classes = settings.classes
    if settings.weights and Path(settings.weights).is_dir():
        # A run's weights only work on the pixels and labels that they were trained with.
        earlier = RunFolder(settings.weights).read_result()
        preprocess = preprocess or (earlier["preprocess"] and Preprocess(**earlier["preprocess"]))
        channels, size = earlier["input_shape"][0], size or tuple(earlier["input_shape"][1:])
        classes = classes or tuple(earlier["classes"])
    source = open_parts(given or {"train": settings.dataset}, channels, size, preprocess)
    if preprocess is None and source.shape[0] == 3:
        preprocess = library
    return prepare(
        source,
        classes=classes,
        preprocess=preprocess,
        subset=settings.subset,
        memory_limit=settings.memory_limit,
    )
