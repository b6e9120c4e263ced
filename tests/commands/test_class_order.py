"""A model's outputs are given other names only where its answers prove them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery.commands.inputs.class_order import in_the_models_order
from prunery.data.dataset import prepare
from prunery.data.opening import open_source
from prunery_runtime.images.preprocess import Preprocess


def answering(labels, answers):
    """Images whose brightest row is the answer of a model that reads only that."""
    count = labels.max() + 1
    images = (np.eye(count, dtype=np.uint8)[answers] * 255)[:, :, None, None]
    arrays = {f"x_{part}": images for part in ("train", "val", "test")}
    np.savez("d.npz", **arrays, y_train=labels, y_val=labels, y_test=labels)
    return prepare(open_source("d.npz", None, None), preprocess=Preprocess())


def swapped(labels):
    return np.where(labels < 2, 1 - labels, labels)


@pytest.mark.parametrize("count", [2, 5])
def test_a_clear_order_is_used_and_said(count):
    labels = np.arange(40 * count) % count
    with pytest.warns(prunery.PruneryWarning, match="100% if output 0 is '1', 1 is '0'"):
        data = in_the_models_order(nn.Flatten(), answering(labels, swapped(labels)))
    assert torch.equal(data.test.labels, torch.from_numpy(swapped(labels)))


def test_a_model_that_is_often_wrong_is_not_relabelled():
    labels = np.arange(250) % 5
    data = answering(labels, np.where(np.arange(250) % 7, swapped(labels), (labels + 2) % 5))
    with pytest.raises(prunery.PruneryError, match=r"proves no other.*--classes"):
        in_the_models_order(nn.Flatten(), data)
    with pytest.warns(prunery.PruneryWarning, match="stated order is kept"):
        kept = in_the_models_order(nn.Flatten(), replace(data, order_is_stated=True))
    assert kept.classes == data.classes


def test_a_class_of_too_few_images_is_not_moved():
    labels = np.repeat(np.arange(5), [60, 60, 60, 60, 2])
    with pytest.raises(prunery.PruneryError, match="--classes"):
        in_the_models_order(nn.Flatten(), answering(labels, (labels + 1) % 5))
