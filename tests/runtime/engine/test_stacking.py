"""Batches of an int16 model, whose small planes hold several images."""

import os

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery_runtime.engine import engine as engine_module
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.lowering.stacking import stacked
from prunery_runtime.engine.planning.program import plan
from prunery_runtime.engine.running.loaded import LoadedProgram
from prunery_runtime.engine.target import TARGETS
from prunery_runtime.graph.model_file import read_model
from tests.helpers import lived_in
from tests.nets import conv_bn, head
from tests.runtime.engine.cases import live_model, saved_as_int16

pytestmark = pytest.mark.filterwarnings("ignore:Using padding")


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_random_graphs_give_the_same_bits_stacked(first):
    count = 0
    for seed in range(first, first + 10):
        model, images = live_model(seed)
        saved = read_model(
            saved_as_int16(model, images, every_other_in_float32=seed % 4 == 0), keep_sparse=True
        )
        target = list(TARGETS.values())[seed % 4]
        if steps := stacked(lower(saved.graph, saved.ranges), target.vector_bytes // 4):
            expected = prunery.Engine("m", 1)(images.numpy())
            logits = np.empty_like(expected)
            LoadedProgram(plan(steps, target, 1)).run_stack(images.numpy(), logits)
            assert np.array_equal(logits, expected), seed
            count += 1
    assert count >= 3


def test_an_input_that_is_read_in_place_is_stacked_rightly(monkeypatch):
    monkeypatch.setattr(engine_module, "_LEAST_WORK_TO_SHARE", 0)
    torch.manual_seed(0)
    images = torch.randn(16, 3, 4, 4)
    model = nn.Sequential(nn.Hardswish(), nn.Conv2d(3, 3, 1), nn.Sigmoid(), nn.Conv2d(3, 8, 1))
    engine = prunery.Engine(saved_as_int16(model, images, every_other_in_float32=True), 1)
    alone = np.concatenate([engine(image[None]) for image in images.numpy()])
    assert np.array_equal(engine(images.numpy()), alone)
    assert engine._stack


@pytest.fixture
def images(monkeypatch):
    monkeypatch.setattr(engine_module, "_LEAST_WORK_TO_SHARE", 0)
    images = torch.randn(43, 3, 12, 12)
    layers = conv_bn(3, 8), nn.MaxPool2d(2), conv_bn(8, 16), nn.MaxPool2d(3, 2, 1), conv_bn(16, 16)
    saved_as_int16(lived_in(nn.Sequential(*layers, head(16)), images), images)
    return images.numpy()


@pytest.mark.parametrize("threads", [1, 2])
def test_any_batch_gives_each_image_its_own_bits(images, threads, monkeypatch):
    engine, sizes, run = prunery.Engine("m", threads), [], LoadedProgram.run_stack
    monkeypatch.setattr(LoadedProgram, "run_stack", lambda *a: sizes.append(len(a[1])) or run(*a))
    alone = np.concatenate([engine(image[None]) for image in images])
    assert not sizes
    for count in (15, 16, 17, 43):
        assert np.array_equal(engine(images[:count]), alone[:count])
    assert sum(sizes) >= 32


@pytest.mark.parametrize("replaced", [False, True])
def test_a_batch_does_not_depend_on_what_has_become_of_the_file(images, replaced):
    engine = prunery.Engine("m", 1)
    alone = np.concatenate([engine(image[None]) for image in images])
    os.remove("m")
    if replaced:
        saved_as_int16(nn.Sequential(conv_bn(3, 8, stride=4), head(8)).eval(), torch.tensor(images))
    assert np.array_equal(engine(images), alone)
