"""Cutting with a least-squares re-fit, against NumPy, unfold and the magnitude cut."""

import copy
import math

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import Conv2dSame, StdConv2d
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from prunery.importers.capture.capture import capture
from prunery.pruning import refit
from prunery.pruning.budget import WeightBudget
from prunery.pruning.by_cost import CostBudget, CostLimit
from prunery.pruning.costs import Costs, Price
from prunery.pruning.layer_views import as_matrices, draw_places, inputs_at, outputs_at
from prunery.pruning.one_shot import prune_weights
from prunery.pruning.refit import NotFiniteError, cut_and_refit
from prunery.pruning.scope import count_weights, prunable_weights
from prunery.pruning.sensitivity import MOST_COLUMNS, following_norms, sensitivities, unfit_layers
from prunery.pruning.worth import Worth
from prunery_runtime.errors import UnsupportedModelError
from tests.helpers import lived_in, relative_error
from tests.nets import random_depthwise_model

IMAGES = torch.randn(96, 3, 8, 8, generator=torch.Generator().manual_seed(0))
pairs = lambda least, most: st.tuples(*2 * [st.integers(least, most)])  # noqa: E731


def cut(model, removed, images=IMAGES):
    return cut_and_refit(model, prunable_weights(model), images, WeightBudget(), removed)


def mobile(classes=3):
    def block(inputs, outputs, side, groups=1):
        conv = nn.Conv2d(inputs, outputs, side, padding="same", groups=groups, bias=False)
        return conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)

    layers = *block(3, 8, 3), *block(8, 32, 1), *block(32, 32, 3, 32), *block(32, 24, 1)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, classes))
    return lived_in(model, IMAGES)


def transformer():
    return VisionTransformer(8, 4, num_classes=3, embed_dim=16, depth=2, num_heads=2).eval()


@given(
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 3),
    pairs(1, 2),
    st.sampled_from([1, 2, 6]),
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
)
@torch.no_grad()
def test_a_layers_samples_are_unfolds(kernel, stride, padding, dilation, groups, mode):
    conv = nn.Conv2d(6, 12, kernel, stride, padding, dilation, groups, False, mode)
    images = torch.randn(2, 6, 9, 11).contiguous(memory_format=torch.channels_last)
    outputs = conv(images)
    image, row, column = places = draw_places(conv, outputs, 20, torch.Generator())
    sides = 2 * [padding[1]] + 2 * [padding[0]]
    padded = functional.pad(images, sides, mode.replace("zeros", "constant"))
    patches = functional.unfold(padded, kernel, dilation, 0, stride)
    seen = inputs_at(conv, images, places)
    expected = patches[image, :, row * outputs.shape[3] + column]
    assert torch.equal(seen.transpose(0, 1).flatten(1), expected)
    products = seen @ as_matrices(conv, conv.weight).mT
    torch.testing.assert_close(products, outputs_at(conv, outputs, places))


@pytest.mark.parametrize("bias", [True, False])
def test_the_kept_weights_are_numpys_least_squares(monkeypatch, bias):
    monkeypatch.setattr(refit, "_DAMPING", 0)
    monkeypatch.setattr(refit, "_DAMPING_WHEN_FEW", 0)
    inputs = torch.randn(96, 12) @ (torch.eye(12) + 0.2 * torch.randn(12, 12)) + 0.5
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 5, bias))
    wanted = model(inputs).detach().numpy()
    (mask,) = cut(model, 0.5, inputs.view(96, 3, 2, 2)).values()
    for number, kept in enumerate(mask):
        columns = np.c_[inputs[:, kept].numpy(), np.ones((96, int(bias)))]
        best = np.linalg.lstsq(columns, wanted[:, number])[0]
        found = model[1].weight[number, kept].tolist() + (
            [model[1].bias[number].item()] if bias else []
        )
        np.testing.assert_allclose(found, best, atol=1e-3)


@pytest.mark.parametrize("classes", [1, 2])
def test_sensitivity_is_the_fisher_information(classes):
    layer = nn.Linear(192, classes)
    model = nn.Sequential(nn.Flatten(), layer).requires_grad_(False)
    logits = model(IMAGES) / 2
    chance = (logits[:, 0] - (logits[:, 1] if classes == 2 else 0)).sigmoid()
    felt = sensitivities(model, {"1": layer}, IMAGES.repeat(8, 1, 1, 1), torch.Generator())["1"]
    assert felt.tolist() == pytest.approx(classes * [8 * float(chance @ (1 - chance))], rel=0.15)


@pytest.mark.parametrize("make", [mobile, transformer])
def test_a_cut_of_nothing_changes_no_answer(make):
    model, others = make(), torch.randn(8, 3, 8, 8)
    expected = model(others).detach()
    assert all(mask.all() for mask in cut(model, 0).values())
    assert relative_error(model(others).detach(), expected) < 1e-4


@pytest.mark.parametrize("make", [mobile, transformer, lambda: mobile(1)])
def test_each_cut_meets_its_count_and_no_weight_comes_back(make):
    model = make().to(memory_format=torch.channels_last)
    weights = prunable_weights(model)
    # Weights that do no harm tie with those that are gone.
    for norm in [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]:
        norm.bias.data[::2] = -100
    before = {name: weight != 0 for name, weight in weights.items()}
    for removed in (0.1, 0.2, 0.85):
        masks = cut(model, removed)
        total, kept = count_weights(weights.values())
        assert total - kept == math.floor(total * removed)
        for name, weight in weights.items():
            assert torch.equal(weight != 0, masks[name]) and (masks[name] <= before[name]).all()
        before = masks


def test_it_keeps_a_trained_nets_answers_far_better_than_magnitude():
    images = torch.randn(512, 3, 1, 1) + 0.5 * torch.randn(512, 3, 8, 8)
    labels, model = images.mean((2, 3)).argmax(1), mobile().train()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.randint(256, (40, 32)):
        optimizer.zero_grad()
        functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    by_size, unseen = prune_weights(copy.deepcopy(model.eval()), 0.7), images[256:]
    expected = model(unseen).softmax(1)
    cut(model, 0.7, images[:256])
    ours, theirs = ((m(unseen).softmax(1) - expected).abs().mean() for m in (model, by_size))
    assert ours < theirs / 3


def test_it_gives_the_same_bits_and_leaves_no_trace():
    model = mobile().train()
    twin, state, images = copy.deepcopy(model), torch.get_rng_state(), IMAGES.clone()
    cut(model, 0.6, images)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(images, IMAGES)
    torch.manual_seed(5)
    cut(twin, 0.6)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())
    for each in model.modules():
        assert each.training and not each._forward_hooks and not each._forward_pre_hooks


@pytest.mark.parametrize("images", [IMAGES[:1], torch.zeros(4, 3, 8, 8), torch.ones(4, 3, 8, 8)])
def test_images_that_say_little_blow_no_weight_up(images):
    model = mobile()
    cut(model, 0.7, images)
    assert all(each.abs().max() < 30 for each in model.parameters())


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_model_that_is_not_finite_is_refused_and_left_alone(value):
    model = mobile()
    model[3].weight.data[:, 0] = value
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(NotFiniteError):
        cut(model, 0.5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def test_large_pictures_come_in_smaller_numbers():
    model = nn.Sequential(nn.AvgPool2d(56), nn.Flatten(), nn.Linear(16, 2))
    counts = []
    model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    cut(model, 0.5, torch.randn(1, 1, 224, 224).expand(256, -1, -1, -1))
    assert 64 <= max(counts) <= 256 * 128**2 / 224**2


class Odd(nn.Module):
    def __init__(self, route, layer=None):
        super().__init__()
        self.route, self.odd, self.head = route, layer or nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, images):
        return self.head(self.route(self.odd, images)).mean((1, 2))


def tied():
    model = Odd(lambda layer, x: layer(x))
    model.head.weight = model.odd.weight
    return model


UNFIT = {
    "twice": lambda: Odd(lambda layer, x: layer(layer(x))),
    "never": lambda: Odd(lambda _, x: x),
    "detached": lambda: Odd(lambda layer, x: layer(x).detach()),
    "without gradients": lambda: Odd(torch.no_grad()(lambda layer, x: layer(x))),
    "by keyword": lambda: Odd(lambda layer, x: layer(input=x)),
    "tied": tied,
    "parametrised": lambda: Odd(lambda layer, x: layer(x), spectral_norm(nn.Linear(8, 8))),
    "own padding": lambda: Odd(lambda layer, x: layer(x), Conv2dSame(3, 3, 3)),
    "standardised": lambda: Odd(lambda layer, x: layer(x), StdConv2d(3, 3, 3)),
    "attention": lambda: Odd(
        lambda layer, x: layer(*3 * [x[:, 0]])[0][:, None], nn.MultiheadAttention(8, 2)
    ),
    "wide": lambda: Odd(
        lambda layer, x: layer(functional.pad(x, (0, MOST_COLUMNS))), nn.Linear(MOST_COLUMNS + 8, 8)
    ),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_a_layer_that_cannot_be_refitted_is_named(kind):
    model = UNFIT[kind]()
    assert unfit_layers(model, prunable_weights(model), IMAGES) == ["odd"]
    with pytest.raises(UnsupportedModelError, match="odd"):
        cut(model, 0.5)


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_vit", "test_convnext"])
def test_timms_nets_can_be_refitted(name):
    model = timm.create_model(name, num_classes=3, **({"img_size": 32} if "vit" in name else {}))
    assert not unfit_layers(model, prunable_weights(model), torch.zeros(1, 3, 32, 32))


def test_a_layer_that_no_image_reaches_is_still_felt():
    table = torch.randn(8)
    model = Odd(lambda layer, x: x + 30 * layer(table))
    assert sensitivities(model, {"odd": model.odd}, IMAGES, torch.Generator())["odd"].min() > 0
    expected = model(IMAGES).detach()
    cut(model, 0.3)
    assert relative_error(model(IMAGES).detach(), expected) < 0.05


def test_a_norm_behind_an_activation_does_not_take_the_layers_mean():
    first, second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)
    model = nn.Sequential(first, nn.ReLU(True), nn.BatchNorm2d(4), second, nn.BatchNorm2d(4)).eval()
    assert following_norms(model, {"0": first, "3": second}, IMAGES) == {"3": model[4]}


def cut_by_worth(model, images, kept, exclude=()):
    weights = prunable_weights(model, exclude)
    costs = Costs(0, dict.fromkeys(weights, Price(1, 20)))
    limits = [CostLimit(costs, kept * costs.of_dense(weights))]
    worth = Worth(capture(model, images[:1]), weights, limits)
    budget = CostBudget(costs, limits, 1 - kept, 0)
    masks = cut_and_refit(model, weights, images, budget, 1 - kept, worth)
    return masks, costs.of_weights(masks) / costs.of_dense(weights)


def test_channels_go_whole_from_their_writers_and_their_readers():
    masks, kept = cut_by_worth(mobile(), IMAGES, 0.4)
    assert 0.36 < kept <= 0.4
    unread = ~masks["9"].any(0).flatten()
    assert unread.sum() >= 8
    assert not masks["3"][unread].any() and not masks["6"][unread].any()


@pytest.mark.parametrize("exclude", [["14"], ["9"]])
def test_channels_that_an_excluded_layer_reads_are_not_worthless(exclude):
    model = mobile()
    expected = model(IMAGES).detach()
    masks, _ = cut_by_worth(model, IMAGES, 0.8, exclude)
    assert all(mask.float().mean() > 0.3 for mask in masks.values())
    assert (model(IMAGES) - expected).std(0).mean() < 0.5 * expected.std(0).mean()


@pytest.mark.parametrize("seed", range(6))
def test_random_nets_keep_their_limit(seed):
    model, images = random_depthwise_model(seed)
    _, kept = cut_by_worth(model, images, 0.5)
    assert 0.2 < kept <= 0.5 and model(images).isfinite().all()
