"""Models as people write them, held against the untouched model."""

import collections
import dataclasses
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import prunery
from prunery.commands.inputs.model import checked_model
from prunery.importers.capture import reference
from prunery.importers.capture.capture import frozen_copy
from prunery.importers.models.answers import probe_images
from prunery.importers.models.build import build_model
from prunery.importers.models.weights import restore_state, state_copy
from prunery.importers.models.working_copy import copy_of, working_copy
from prunery.pruning.rescale import rescale_for_sgd
from prunery.pruning.scope import prunable_weights
from prunery.train.recipes.registry import settings_for
from prunery_runtime.errors import UnsupportedModelError
from tests.helpers import lived_in, relative_error
from tests.nets import Apply, conv_bn, head

IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
Pair = collections.namedtuple("Pair", "features logits")
Holder = dataclasses.make_dataclass("Holder", ["loss", "logits"])


def net(*middle, classes=3):
    return lived_in(nn.Sequential(conv_bn(3, 8), *middle, head(8, classes)), IMAGES)


def checked(model, classes=3, **settings):
    settings = settings_for("prune", {"sparsity": 0.5} | settings)
    probes = probe_images(IMAGES)
    return checked_model(working_copy(model), probes, classes, settings)[0]


@pytest.mark.parametrize(
    ("ending", "squashes"),
    [
        (lambda z: z.softmax(1), True),
        (lambda z: z.exp() / z.exp().sum(1, keepdim=True), True),
        (lambda z: {"loss": None, "scores": F.softmax(z[..., None, None], dim=1)}, True),
        (lambda z: Pair(z * 2, z), False),
        (lambda z: Holder(z.sum(1), z), False),
        (lambda z: (z.repeat(1, 2), z), False),
        (lambda z: z[..., None, None].squeeze(), False),
    ],
)
@torch.no_grad()
def test_training_sees_logits_and_the_file_keeps_the_ending(ending, squashes):
    bare = net()
    given = nn.Sequential(bare, Apply(ending))
    model, logits = checked(given), bare(IMAGES)
    assert list(model.state_dict()) == list(given.state_dict())
    served = logits.softmax(1) if squashes else logits
    assert relative_error(model.eval()(IMAGES[:1]), served[:1]) < 1e-5
    assert relative_error(frozen_copy(model, IMAGES)(IMAGES).softmax(1), logits.softmax(1)) < 1e-5
    trained = model.train()(IMAGES).softmax(1)
    assert relative_error(trained, bare.train()(IMAGES).softmax(1)) < 1e-4


@pytest.mark.parametrize(
    "ending", [lambda z: z[:, 0], torch.sigmoid, lambda z: z.sigmoid().clamp(1e-6, 1).squeeze()]
)
@torch.no_grad()
def test_a_single_score_is_the_second_class(ending):
    bare = net(classes=1)
    model = checked(nn.Sequential(bare, Apply(ending)), 2).eval()
    assert relative_error(model(IMAGES).softmax(1)[:, 1:], bare(IMAGES).sigmoid()) < 1e-3


@torch.no_grad()
def test_a_sigmoid_for_each_class_is_served_and_not_trained_through():
    bare = net()
    model = checked(nn.Sequential(bare, nn.Sigmoid()))
    assert relative_error(model.eval()(IMAGES), bare(IMAGES).sigmoid()) < 1e-5
    assert relative_error(model.train()(IMAGES), bare.train()(IMAGES)) < 1e-4


class WithSideClassifier(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.body, self.main, self.side, self.step = conv_bn(3, 8), head(8), head(8), step

    def forward(self, x):
        x = self.body(x)
        return (self.main(x), self.side(x))[:: self.step] if self.training else self.main(x)


@pytest.mark.parametrize("step", [1, -1])
def test_a_side_classifier_is_neither_trained_on_nor_counted(step):
    model = checked(WithSideClassifier(step)).train()
    torch.testing.assert_close(model(IMAGES), model.main(model.body(IMAGES)))
    assert list(prunable_weights(model)) == ["body.0", "main.2"]


def two_heads(returned, width):
    layers = conv_bn(3, 8), head(8), head(8, width)
    return lived_in(Apply(lambda x, body, a, b: returned(body(x), a, b), *layers), IMAGES)


@pytest.mark.parametrize(
    "returned",
    [
        lambda x, a, _: (x, a(x)),
        lambda x, a, _: (x.flatten(1), a(x)),
        lambda x, a, _: (a(x).log_softmax(1), a(x).softmax(1)),
    ],
)
def test_features_and_the_same_scores_again_leave_no_doubt(returned):
    model = two_heads(returned, 3)
    expected = model.layers[1](model.layers[0](IMAGES)).softmax(1)
    assert relative_error(prunery.compact(model, IMAGES)(IMAGES).softmax(1), expected) < 1e-5


def test_outputs_that_may_each_be_the_scores_are_not_chosen_among():
    with pytest.raises(UnsupportedModelError, match=r'several outputs .*\(0, 1\).*"logits"'):
        checked(two_heads(lambda x, a, b: (a(x), b(x)), 3))
    model = two_heads(lambda x, a, b: (a(x), b(x)), 2)
    with pytest.raises(UnsupportedModelError, match="--classes"):
        prunery.save(model, IMAGES, "m")
    served = prunery.Engine(prunery.save(model, IMAGES, "m", "abc"))
    assert relative_error(served(IMAGES.numpy()), model(IMAGES)[0]) < 1e-5


@torch.no_grad()
def test_dropout_that_was_left_on_is_held_off():
    model = net(Apply(lambda x: F.dropout(x, 0.5)))
    with pytest.warns(prunery.PruneryWarning, match="training=self.training"):
        copies = checked(model).eval(), prunery.compact(model, IMAGES)
    for each in copies:
        assert relative_error(each(IMAGES), model[2](model[0](IMAGES))) < 1e-5


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.2),
        nn.DataParallel,
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_zeros_under_a_norm_or_a_mask_reach_the_file_and_the_users_own_model(wrap):
    given = net(wrap(nn.Conv2d(8, 8, 3)))
    before = given(IMAGES)
    model = checked(given).eval()
    weights = list(prunable_weights(model).values())
    with torch.no_grad():
        weights[1][:2] = 0
        weights[1][:, :, 0] = 0
    state, back = state_copy(model), copy_of(given)
    back.load_state_dict(state)
    assert relative_error(back(IMAGES), model(IMAGES)) < 1e-5
    kept = prunery.compact(back, IMAGES).parameters()
    assert sum(w.count_nonzero() for w in kept if w.ndim > 1) <= sum(
        map(torch.count_nonzero, weights)
    )
    exact = weights[1].clone()
    restore_state(model, state)
    assert torch.equal(weights[1], exact) and torch.equal(given(IMAGES), before)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True))


def test_standardised_weights_are_refused_with_cures_that_work():
    model = net(Standardised(8, 8, 3))
    with pytest.raises(UnsupportedModelError, match="weights of 1 are standardised"):
        checked(model)
    assert len(prunable_weights(checked(prunery.compact(model, IMAGES)))) == 3
    checked(model, exclude=["1"])
    with pytest.warns(prunery.PruneryWarning, match="holds them whole"):
        prunery.save(prunery.prune_weights(model, 0.5), IMAGES, "m")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, conv, a, b: b(conv(a(conv(x)))),
        lambda x, conv, a, b: a(conv(x)) + b(x) * conv.weight.std(),
    ],
)
@torch.no_grad()
def test_rescaling_never_changes_the_answers(function):
    model = net(
        Apply(function, nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.BatchNorm2d(8))
    )
    model[1].layers[0].weight.normal_()
    before = model(IMAGES)
    rescale_for_sgd(model, IMAGES)
    assert relative_error(model(IMAGES), before) < 1e-5


@pytest.mark.parametrize(
    "hidden",
    [lambda x: x / len(x), lambda x: x * (1 + float(np.ptp(x.detach().numpy()) > 2))],
)
def test_what_capture_cannot_see_is_refused_by_layer(hidden):
    model = nn.Sequential(nn.Identity(), Apply(hidden), net())
    with pytest.raises(UnsupportedModelError, match="its layer 1 does something that prunery"):
        prunery.save(model, IMAGES, "m")


def test_a_run_whose_engine_is_astray_is_refused_before_it_writes(cli, npz, monkeypatch):
    run = prunery.Engine.__call__
    monkeypatch.setattr(prunery.Engine, "__call__", lambda *given: 1.1 * run(*given))
    printed = cli(f"prune --arch tests.nets:tiny --dataset {npz} --epochs 1 --out o", 2)
    assert "does not give the model's own answers" in printed.err
    assert not Path("o").exists()


def test_a_fault_in_folding_is_caught_at_its_layer(monkeypatch):
    def faulty(graph):
        graph = graph.ending_at(len(graph.nodes) - 1)
        if any(node.name == "1" for node in graph.nodes):
            graph.affine(len(graph.nodes) - 1, 2, 0)
        return graph

    monkeypatch.setattr(reference, "shrink", faulty)
    with pytest.raises(UnsupportedModelError, match="its layer 1 is where they part"):
        prunery.compact(net(nn.Conv2d(8, 8, 1)), IMAGES)


@pytest.mark.parametrize(
    "make",
    [
        lambda: net().half(),
        lambda: net().bfloat16(),
        lambda: nn.Sequential(Apply(torch.log), net().eval()),
        lambda: nn.Sequential(net(), Apply(lambda z: (z + 100) - (z * 1.0000001 + 100))),
        lambda: build_model("resnet56", 3, (3, 8, 8)),
    ],
)
def test_rounding_and_nan_on_noise_refuse_nothing(make):
    with warnings.catch_warnings(action="error"):
        assert prunery.compact(make(), IMAGES)(IMAGES).shape == (4, 3)


def test_a_whole_run_hands_back_the_users_own_model(npz):
    body = net()
    prune.l1_unstructured(body[0][0], "weight", 0.2)
    given = nn.Sequential(body, Apply(lambda z: {"logits": z}))
    settings = {"epochs": 1, "batch_size": 32, "seed": 1, "tensorboard": False}
    result = prunery.prune(given, npz, sparsity=0.5, **settings)
    assert list(result.model.state_dict()) == list(given.state_dict())
    assert (
        sum(
            int(w.count_nonzero())
            for w in (result.model[0][0][0].weight, result.model[0][1][2].weight)
        )
        == 120
    )
    served = prunery.Engine(result.path)(IMAGES.numpy())
    assert relative_error(served, result.model(IMAGES)["logits"]) < 1e-4
