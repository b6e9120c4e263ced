"""A dataset's three splits as tensors, to calibrate a model file on and to compare its forms."""

import warnings
from dataclasses import replace
from pathlib import Path

import torch

from prunery.commands.model_splits import (
    MAY_BE_SEEN,
    held_out_of,
    joint_history,
    open_for,
    with_models_classes,
)
from prunery.compress.labelled import LabelledImages
from prunery.data.held_out import three_splits
from prunery.data.history import PARTS
from prunery.data.split import Split
from prunery.terminal import say
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.graph.model_file import ModelFile


def open_images(model: ModelFile, path: Path, dataset: str, *others: Path) -> LabelledImages:
    """Images are held out of `others` too. Without labels, the model's answers stand in."""
    source, preprocess = open_for(model, path, dataset, needs_labels=False)
    history = joint_history(source, path, *others)
    train, val, test = held_out_of(source, history, *PARTS)
    may_be_seen = source.val is None and not history.covers(source.train)
    if not (val and test) and all(drawn := three_splits(source)):
        # Two forms of one model can still be compared on them.
        (train, val, test), may_be_seen = drawn, True
        warnings.warn(
            f"{path} was trained on the images that score it here, so its accuracy reads too high.",
            PruneryWarning,
            1,
        )
    elif source.test is None and not (source.unlabelled or history.covers(source.train)):
        say(MAY_BE_SEEN)
    if not source.unlabelled:
        (train, val, test), _ = with_models_classes((train, val, test), source, model, path)
    if not (train and val and test):
        raise PruneryError(f"{dataset} has too few images to calibrate on some and test on others.")
    train, val, test = map(Split.of, (train, val, test))
    images = LabelledImages(train, val, test, model.graph.input_shape, preprocess, model.ending)
    if not source.unlabelled:
        return replace(images, val_may_be_seen=may_be_seen)
    teacher = Engine(replace(model, ranges=None))
    val, test = (
        replace(split, labels=torch.from_numpy(images.predictions(teacher, split)))
        for split in (val, test)
    )
    return replace(images, val=val, test=test, unlabelled=True)
