import copy
import itertools

import pytest
import torch
from torch import nn

import prunery
from prunery.importers.capture.capture import capture
from prunery.importers.models.build import build_model
from prunery.pruning import GeometricSchedule, GradualFilterPruner, SoftFilterPruner
from prunery.pruning.filters import choose_filters, convolution_filters
from prunery.pruning.rescale import rescale_for_sgd
from prunery_runtime.graph.shrink import shrink
from tests.helpers import lived_in, relative_error
from tests.nets import Apply, conv_bn, head, random_model

IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def widths(model):
    return [
        (m.in_channels, m.out_channels, m.groups)
        for m in model.modules()
        if isinstance(m, nn.Conv2d)
    ]


def halved(*layers, **options):
    model = lived_in(nn.Sequential(*layers), IMAGES)
    choice = prunery.prune_filters(model, IMAGES, keep=0.5, **options)
    small = prunery.compact(model, IMAGES)
    assert relative_error(small(IMAGES), model(IMAGES)) < 1e-5
    return widths(small), choice


@torch.no_grad()
def test_a_zeroed_filter_before_a_batch_norm_with_a_bias():
    model = lived_in(nn.Sequential(conv_bn(3, 8), conv_bn(8, 4), head(4)), IMAGES)
    model[0][0].weight[:5] = 0
    model[0][1].bias[:] = 3
    small = prunery.compact(model, IMAGES)
    assert relative_error(small(IMAGES), model(IMAGES)) < 1e-5
    assert prunery.count_macs(small, IMAGES) == 64 * 9 * (3 * 3 + 3 * 4) + 4 * 3


def test_mobilenets_widths_stay_whole_vectors():
    images = torch.randn(2, 3, 32, 32)
    model = lived_in(build_model("torchvision:mobilenet_v2", 10, (3, 32, 32)), images)
    choice = prunery.prune_filters(model, images, keep=0.9)
    assert all(outputs % 8 == 0 for _, outputs, _ in widths(prunery.compact(model, images)))
    assert choice.asked == 0.9
    assert choice.achieved == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(("groups", "after"), [(32, 16), (8, 4), (2, 2)])
def test_grouped_convolutions_shrink_on_both_sides(groups, after):
    found, _ = halved(conv_bn(3, 32), conv_bn(32, 32, groups=groups), head(32))
    assert found == [(3, 16, 1), (16, 16, after)]


def test_squeeze_and_excitation():
    gate = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), conv_bn(16, 8, 1), nn.Conv2d(8, 16, 1), nn.Sigmoid()
    )
    model = lived_in(
        nn.Sequential(conv_bn(3, 16), Apply(lambda x, g: x * g(x), gate), head(16)), IMAGES
    )
    prunery.prune_filters(model, IMAGES, keep=0.5)
    small = prunery.compact(model, IMAGES)
    assert relative_error(small(IMAGES), model(IMAGES)) < 1e-5
    assert [tuple(p.shape[:2]) for p in small.parameters() if p.ndim > 1] == [
        (8, 3),
        (4, 8),
        (8, 4),
        (3, 8),
    ]


def test_nested_concatenation_and_a_tensor_used_twice():
    nested = Apply(
        lambda x, a, b: torch.cat([x, torch.cat([a(x), x, b(x)], 1)], 1),
        conv_bn(8, 4),
        conv_bn(8, 6),
    )
    found, _ = halved(conv_bn(3, 8), nested, nn.BatchNorm2d(26), conv_bn(26, 4), head(4))
    assert found == [(3, 4, 1), (4, 2, 1), (4, 3, 1), (13, 2, 1)]


def test_flatten_into_linear_and_a_layer_run_twice():
    twice = Apply(lambda x, layer: layer(layer(x)), conv_bn(8, 8))
    found, _ = halved(conv_bn(3, 8), twice, nn.Flatten(), nn.Linear(512, 3))
    assert found == [(3, 4, 1), (4, 4, 1), (4, 4, 1)]


def test_split_and_shuffle():
    def unit(x, branch):
        left, right = x.chunk(2, 1)
        return nn.functional.channel_shuffle(torch.cat([left, branch(right)], 1), 2)

    found, _ = halved(conv_bn(3, 16), Apply(unit, conv_bn(8, 8)), conv_bn(16, 4), head(4))
    assert found == [(3, 8, 1), (4, 4, 1), (8, 2, 1)]


def test_what_is_unsafe_or_excluded_is_left_whole_and_named():
    norm = Apply(lambda x, n: n(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.LayerNorm(8))
    found, choice = halved(
        conv_bn(3, 8), norm, conv_bn(8, 8), conv_bn(8, 8), head(8), exclude=["3"]
    )
    assert found == [(3, 8, 1), (8, 4, 1), (4, 8, 1)]
    assert "LayerNorm" in choice.left_whole["0.0"]
    assert "excluded" in choice.left_whole["3.0"]


@torch.no_grad()
def model_with_filters_to_lose(number):
    """A random model whose answers follow the image, and have filters behind them that may go."""
    for seed in itertools.count(1000 * number):
        model, images = random_model(seed)
        # Removing a filter that is zero already would show nothing.
        for weight in (each for each in model.parameters() if each.ndim in (2, 4)):
            weight += (weight == 0) * torch.randn_like(weight) / weight[0].numel() ** 0.5
        outputs, trial = model(images), copy.deepcopy(model)
        if relative_error(outputs.roll(1, 0), outputs) > 0.02:
            prunery.prune_filters(trial, images, keep=0.6, round_to=1)
            if relative_error(trial(images), outputs) > 1e-3:
                return model, images


def shrunk_macs(model, images):
    return shrink(capture(model, images)).macs()


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("number", range(20))
@torch.no_grad()
def test_random_graphs_compact_exactly(number):
    model, images = model_with_filters_to_lose(number)
    before = shrunk_macs(model, images)
    assert prunery.prune_filters(model, images, keep=0.6, round_to=1).achieved < 1
    assert shrunk_macs(model, images) < before
    assert relative_error(prunery.compact(model, images)(images), model(images)) < 1e-4


@torch.no_grad()
def test_a_large_gain_does_not_save_a_weak_filter_and_a_zero_gain_dooms_a_strong_one():
    model = lived_in(nn.Sequential(conv_bn(3, 8), head(8)), IMAGES)
    conv, norm = model[0][:2]
    conv.weight[:3] *= 0.01
    norm.weight[:3] = 1e4
    conv.weight[7] *= 10
    norm.weight[7] = 0
    choice = prunery.prune_filters(model, IMAGES, keep=0.5)
    assert choice.masks["0.0.weight"].nonzero().flatten().tolist() == [3, 4, 5, 6]


def pruned_gradually(model, images, keep, steps=10):
    choice = choose_filters(model, images, keep, round_to=1, exclude=())
    pruner = GradualFilterPruner(model, choice, GeometricSchedule(1 - keep, steps, 0.7, 1))
    history = []
    for _ in range(steps):
        model.zero_grad()
        model(images).square().mean().backward()
        pruner.before_step()
        pruner.after_step()
        history.append({name: mask.clone() for name, mask in pruner.masks.items()})
    assert pruner.at_target
    return choice, history


def test_gradual_removal_takes_strong_filters_that_never_fire():
    model = lived_in(nn.Sequential(conv_bn(3, 16), head(16)), IMAGES).train()
    with torch.no_grad():
        model[0][0].weight[:8] *= 100
        model[0][1].bias[:8] = -100
    choice, history = pruned_gradually(model, IMAGES, 0.5)
    assert choice.masks["0.0.weight"].tolist() == [True] * 8 + [False] * 8
    assert 8 < history[0]["0.0.weight"].sum() < 16
    assert history[-1]["0.0.weight"].tolist() == [False] * 8 + [True] * 8


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("number", range(20, 30))
def test_gradual_removal_never_goes_back_and_ends_on_the_chosen_widths(number):
    model, images = model_with_filters_to_lose(number)
    choice, history = pruned_gradually(model, images, 0.6)
    assert choice.masks
    for name, mask in choice.masks.items():
        assert history[-1][name].sum() == mask.sum()
        assert all((then[name] <= now[name]).all() for now, then in itertools.pairwise(history))
    with torch.no_grad():
        assert relative_error(prunery.compact(model, images)(images), model(images)) < 1e-4


def zero_filters(conv):
    return int((conv.weight.flatten(1) == 0).all(1).sum())


@pytest.mark.parametrize(("filters", "lost"), [(10, 1), (16, 1), (32, 3), (64, 6)])
def test_a_soft_filter_grows_back_until_the_mask_is_fixed(filters, lost):
    model = lived_in(nn.Sequential(conv_bn(3, filters), head(filters)), IMAGES).train()
    conv, norm, _ = model[0]
    found = convolution_filters(model, IMAGES, shortcuts=False)
    pruner = SoftFilterPruner(model, found, rate=0.9, epochs=3, fixed_from=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    norm.bias.data.fill_(0.5)
    weakest = conv.weight.flatten(1).norm(dim=1).argsort()[:lost]
    for completed, after_a_step in ((1, 0), (2, lost)):
        pruner.end_epoch(completed)
        assert zero_filters(conv) == lost
        assert completed > 1 or not conv.weight[weakest].any()
        model(IMAGES).square().sum().backward()
        optimizer.step()
        pruner.after_step()
        assert zero_filters(conv) == after_a_step
    assert int((norm.bias == 0).sum()) == lost


def test_soft_pruning_takes_the_stem_and_shortcuts_only_if_asked():
    model = build_model("resnet18", 10, (3, 8, 8))
    usual, everything = (
        set(convolution_filters(model, IMAGES, shortcuts=s)) for s in (False, True)
    )
    assert everything - usual == {f"layer{n}.0.downsample.0.weight" for n in (2, 3, 4)}
    assert "conv1.weight" in usual
    assert "fc.weight" not in everything


@torch.no_grad()
def test_rescaling_shrinks_weights_and_keeps_the_outputs():
    model = nn.Sequential(conv_bn(3, 8), conv_bn(8, 8), head(8))
    model[1][0].weight *= 50
    expected = lived_in(model, IMAGES)(IMAGES)
    rescale_for_sgd(model, IMAGES)
    assert float(model[1][0].weight.square().sum() / 8) == pytest.approx(2, rel=1e-4)
    assert relative_error(model(IMAGES), expected) < 1e-5
