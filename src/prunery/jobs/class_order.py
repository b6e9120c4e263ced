"""Noticing that a trained model's outputs are in another order than the dataset's classes."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtr
from torch import nn

from prunery.data.classes import relabel
from prunery.data.dataset import Data
from prunery.errors import PruneryWarning, name_some
from prunery.jobs.labelled import batches
from prunery.models.answers import answers

_IMAGES = 256
_BY_LUCK = 0.01


def in_the_models_order(model: nn.Module, data: Data) -> Data:
    """Where the order was only the dataset's own, it becomes the one that the answers show."""
    sample = data.train.select(data.train.spread(_IMAGES))
    with torch.random.fork_rng(devices=[]):
        images = map(torch.from_numpy, batches(sample, data.shape, data.preprocess))
        found = [answers(model, each).argmax(1) for each in images]
    meanings = likelier_order(sample.labels.numpy(), torch.cat(found).numpy(), len(data.classes))
    if meanings is None:
        return data
    classes = tuple(data.classes[each] for each in meanings)
    moved = (f"{n} is {new!r}" for n, new in enumerate(classes) if new != data.classes[n])
    note = f"By the model's answers on training images, output {name_some(moved, 12)}. " + (
        "The stated order is kept: check it, and the labels."
        if data.order_is_stated
        else "That order is used, and not the dataset's. --classes states one."
    )
    warnings.warn(note, PruneryWarning, 1)
    data = replace(data, notes=(*data.notes, note))
    if data.order_is_stated:
        return data
    train, val, test = (
        relabel(s, data.classes, classes) for s in (data.train, data.val, data.test)
    )
    return replace(data, classes=classes, train=train, val=val, test=test)


def likelier_order(labels: np.ndarray, found: np.ndarray, count: int) -> np.ndarray | None:
    """The class that each output means, if that beats the present order beyond luck.

    Some order always fits a sample better, so one half chooses it and the other judges it.
    """
    half = np.random.default_rng(0).permutation(len(labels)) % 2 == 0
    trial = _best_order(labels[half], found[half], count)
    was, now = (found == labels)[~half], (trial[found] == labels)[~half]
    lost, gained = int((was & ~now).sum()), int((now & ~was).sum())
    if gained <= lost or bdtr(lost, lost + gained, 0.5) > _BY_LUCK:
        return None
    order = _best_order(labels, found, count)
    return order if (order[found] == labels).mean() > 0.5 else None


def _best_order(labels: np.ndarray, found: np.ndarray, count: int) -> np.ndarray:
    seen = np.union1d(found, labels)
    # In a tie, an output stays as it is.
    counts = np.eye(len(seen)) / 2
    np.add.at(counts, (seen.searchsorted(found), seen.searchsorted(labels)), 1)
    order = np.arange(count)
    order[seen] = seen[linear_sum_assignment(counts, maximize=True)[1]]
    return order
