import math

import pytest
import torch
from torch import nn

from prunery.pruning import CubicSchedule, StraightThroughPruner
from prunery.pruning.straight_through import clip_filters, shrunk


def test_straight_through_follows_its_formula_and_lets_a_weight_return():
    weight = torch.tensor([-2.0, 0.6, 1.0])
    expected = weight.sign() * (weight.abs() ** 3 - 0.5**3) ** (1 / 3)
    torch.testing.assert_close(shrunk(weight, torch.tensor(0.5)), expected)
    layer = nn.Linear(100, 1, bias=False)
    layer.weight.data = torch.linspace(0.01, 1, 100)[None]
    pruner = StraightThroughPruner(layer, CubicSchedule(0.99, 1))
    pruner.after_step()
    assert layer.weight[0, 0] == 0
    (-4 * layer.weight[0, 0]).backward()
    pruner.before_step()
    torch.optim.SGD(layer.parameters(), 1.0).step()
    pruner.after_step()
    assert layer.weight.nonzero().tolist() == [[0, 0]]
    assert pruner.dense[""][0, 0] == pytest.approx(0.01 + 4 / 2)


def test_filter_clipping_against_a_plain_loop():
    weight, gradient = torch.randn(5, 2, 3, 3), torch.randn(5, 2, 3, 3)
    gradient[1] *= 1e-3
    gradient[2] = 0
    weight[3] = 0
    clipped = gradient.clone()
    clip_filters(clipped, weight, 0.1)
    for own, before, after in zip(weight, gradient, clipped, strict=True):
        longest = 0.1 * max(math.hypot(*own.flatten().tolist()), 1e-3)
        length = math.hypot(*before.flatten().tolist())
        torch.testing.assert_close(
            after, before if length <= longest else before * longest / length
        )


@pytest.mark.parametrize(("clip", "thrown_out"), [(0.1, False), (0, True)])
def test_an_emptied_filter_before_batch_norm_is_not_thrown_out(clip, thrown_out):
    model = nn.Sequential(nn.Conv2d(3, 2, 3, bias=False), nn.BatchNorm2d(2))
    model[0].weight.data[0] *= 1e-3
    pruner = StraightThroughPruner(model, CubicSchedule(0.5, 1), filter_clip=clip)
    pruner.after_step()
    assert not model[0].weight[0].any()
    (model(torch.randn(8, 3, 5, 5)) * torch.randn(8, 2, 3, 3)).mean().backward()
    pruner.before_step()
    torch.optim.SGD(model.parameters(), 0.1).step()
    pruner.after_step()
    assert (pruner.dense["0"][0].norm() > pruner.dense["0"][1].norm()) == thrown_out


@pytest.mark.parametrize(("idle_first", "centres_kept"), [(True, 8), (False, 0)])
def test_taps_that_only_see_padding_go_before_smaller_weights(idle_first, centres_kept):
    conv = nn.Conv2d(2, 4, 3, padding=1)
    conv.weight.data.uniform_(1, 2)[:, :, 1, 1] = 0.1
    pruner = StraightThroughPruner(conv, CubicSchedule(0.8, 1), floor=0, idle_first=idle_first)
    conv(torch.randn(4, 2, 1, 1)).sum().backward()
    pruner.before_step()
    pruner.after_step()
    assert conv.weight[:, :, 1, 1].count_nonzero() == centres_kept


def test_one_gradient_between_thresholds_keeps_a_weight_and_so_does_being_frozen():
    rare, frozen = nn.Linear(4, 1), nn.Linear(1, 1).requires_grad_(False)
    rare.weight.data, frozen.weight.data = torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([[1.5]])
    model = nn.Sequential(rare, frozen)
    pruner = StraightThroughPruner(model, CubicSchedule(0.6, 1), floor=0)
    for inputs in (torch.tensor([1.0, 0, 0, 0]), torch.zeros(4)):
        model.zero_grad()
        model(inputs).backward()
        pruner.before_step()
        pruner.enforce()
    pruner.advance()
    assert rare.weight.nonzero().tolist() == [[0, 0]]
    assert frozen.weight != 0
