"""Noticing that a trained model's outputs are in another order than the dataset's classes."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor, nn

from prunery.commands.inputs.likelier_order import BY_LUCK, likelier_order
from prunery.compress.labelled import batches
from prunery.data.classes import relabel
from prunery.data.dataset import Data
from prunery.importers.models.answers import answers
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some

# Of twelve answers, eleven alike are beyond luck.
_OF_A_CLASS = 12
_IMAGES, _MOST_IMAGES = 256, 1024
# A model that is right less often than this may simply take some classes for others.
_SURE = 0.9


def in_the_models_order(model: nn.Module, data: Data) -> Data:
    """Where the order was only the dataset's own, it becomes the one that the answers prove."""
    sample = data.train.select(_some_of_each_class(data.train.labels))
    with torch.random.fork_rng(devices=[]):
        images = map(torch.from_numpy, batches(sample, data.shape, data.preprocess))
        found = torch.cat([answers(model, each).argmax(1) for each in images]).numpy()
    labels = sample.labels.numpy()
    meanings = likelier_order(labels, found, len(data.classes))
    if meanings is None:
        return data
    classes, right = tuple(data.classes[each] for each in meanings), meanings[found] == labels
    moved = (f"{n} is {new!r}" for n, new in enumerate(classes) if new != data.classes[n])
    finding = (
        f"On {len(sample)} training images the model scores {(found == labels).mean():.0%}, and "
        f"{right.mean():.0%} if output {name_some(moved, 12)}."
    )
    if data.order_is_stated:
        note = f"{finding} The stated order is kept: check it, and the labels."
    elif _beyond_doubt(labels, right, meanings):
        note = f"{finding} That order is used, and not the dataset's."
        train, val, test = (
            relabel(s, data.classes, classes) for s in (data.train, data.val, data.test)
        )
        data = replace(data, classes=classes, train=train, val=val, test=test)
    else:
        raise PruneryError(
            f"{finding} That casts doubt on the dataset's order, but proves no other. Name the "
            "classes in the model's order with --classes. If it has not learnt these classes, "
            "give --dense-epochs."
        )
    warnings.warn(note, PruneryWarning, 1)
    return replace(data, notes=(*data.notes, note))


def _some_of_each_class(labels: Tensor) -> Tensor:
    """Positions, with as many of a rare class as of a common one while it has them."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    classes = labels.unique()
    each = max(_IMAGES // len(classes), min(_OF_A_CLASS, _MOST_IMAGES // len(classes)), 1)
    return torch.cat([shuffled[labels[shuffled] == label][:each] for label in classes])


def _beyond_doubt(labels: np.ndarray, right: np.ndarray, meanings: np.ndarray) -> bool:
    """Nearly all answers fit, and surely most of those for each class that moves."""
    seen, hits = (np.bincount(each, minlength=len(meanings)) for each in (labels, labels[right]))
    moved = meanings != np.arange(len(meanings))
    return bool(right.mean() >= _SURE and (bdtr(seen - hits, seen, 0.5)[moved] <= BY_LUCK).all())
