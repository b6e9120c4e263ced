"""`after_step`, as a user's own loop calls it, against the formulas on paper."""

import copy
import math

import pytest
import torch
from torch import nn

from prunery.pruning import (
    CubicSchedule,
    GeometricSchedule,
    GradualFilterPruner,
    GradualPruner,
    StraightThroughPruner,
)
from prunery.pruning.budget import WeightBudget
from prunery.pruning.filters import choose_filters
from tests.helpers import weights_of
from tests.nets import tiny

IMAGES = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def filter_pruner(model, schedule):
    return GradualFilterPruner(
        model, choose_filters(model, IMAGES, 0.5, round_to=1, exclude=()), schedule
    )


def step(model, pruner, rate=0.05):
    torch.manual_seed(pruner.step)
    model.zero_grad()
    nn.functional.cross_entropy(model(IMAGES), torch.arange(6) % 3).backward()
    pruner.before_step()
    torch.optim.SGD(model.parameters(), rate).step()
    pruner.after_step()


@pytest.mark.parametrize("kind", [GradualPruner, StraightThroughPruner])
def test_zeros_follow_the_ramp_at_each_update_and_hold_between(kind):
    model = tiny()
    # The ramp ends at step 107, which is no multiple of the interval.
    pruner, zeros = kind(model, CubicSchedule(0.8, 214, ramp_end=0.5, interval=3)), 0
    for number in range(1, 115):
        before = weights_of(model) == 0
        step(model, pruner)
        now = weights_of(model) == 0
        if number % 3 == 0 or number == 107:
            zeros = math.floor(816 * 0.8 * (1 - (1 - min(number, 107) / 107) ** 3))
        else:
            assert torch.equal(now, before)
        assert (int(now.sum()), pruner.at_target) == (zeros, number >= 107)
        assert kind is StraightThroughPruner or now[before].all()


def test_filters_go_a_few_at_a_time_and_never_come_back():
    model = tiny()
    pruner, counts = filter_pruner(model, CubicSchedule(0.5, 20, 0.5)), []
    for _ in range(12):
        before = weights_of(model) == 0
        step(model, pruner)
        assert not weights_of(model)[before].any()
        convolutions = [m for m in model.modules() if isinstance(m, nn.Conv2d)]
        counts.append([int(m.weight.flatten(1).any(1).sum()) for m in convolutions])
    assert counts[9:] == [[4, 4]] * 3
    assert len(set(map(tuple, counts))) > 2


@pytest.mark.filterwarnings("ignore:Pruning has emptied")
def test_a_removed_weight_cannot_tie_its_way_back():
    model = tiny()
    # Of equal scores the earliest go, so these last ones would be the first to return.
    model[3][2].weight.data[1:] = 0
    pruner = GradualPruner(model, CubicSchedule(0.5, 10), lambda _, weight: 0 * weight.abs())
    for _ in range(3):
        step(model, pruner)
    assert not model[3][2].weight[1:].any()


def test_a_removed_filter_stays_out_whatever_its_score():
    model = tiny()
    pruner = filter_pruner(model, CubicSchedule(0.5, 10))
    for _ in range(3):
        step(model, pruner)
    removed = ~pruner.kept
    pruner.scores[removed] = 1e9
    step(model, pruner)
    assert removed.any()
    assert not pruner.kept[removed].any()


@pytest.mark.parametrize("kind", [GradualPruner, StraightThroughPruner, filter_pruner])
def test_a_state_dict_carries_the_ramp_on(kind):
    schedule, whole, resumed = GeometricSchedule(0.5, 10), tiny(), tiny()
    pruner, second = kind(whole, schedule), kind(resumed, schedule)
    for _ in range(3):
        step(whole, pruner)
    resumed.load_state_dict(whole.state_dict())
    second.load_state_dict(copy.deepcopy(pruner.state_dict()))
    for _ in range(3):
        step(whole, pruner)
        step(resumed, second)
    assert torch.equal(weights_of(resumed), weights_of(whole))


class CheapSecondLayer(WeightBudget):
    def masks(self, scores, removed):
        return super().masks({"0": scores["0"], "1": scores["1"] * 11}, removed)


@pytest.mark.parametrize(
    ("options", "thresholds"),
    [
        ({"floor": 0}, (4.0, 4.0)),
        ({"floor": 1}, (5.0, 0.3)),
        ({"budget": CheapSecondLayer()}, (5.0, 0.3)),
    ],
    ids=["plain", "floor", "cost"],
)
@pytest.mark.filterwarnings("ignore:Pruning has emptied")
def test_kept_weights_shrink_by_the_highest_removed_score_below_them(options, thresholds):
    model = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 4))
    values = torch.tensor([[4.0, -5, 6, -7]]), torch.tensor([[0.1], [-0.2], [0.3], [-0.5]])
    for layer, value in zip(model, values, strict=True):
        layer.weight.data = value.clone()
    StraightThroughPruner(model, CubicSchedule(5 / 8, 1), idle_first=False, **options).after_step()
    for layer, value, threshold in zip(model, values, thresholds, strict=True):
        cubes = (value.abs() ** 3 - torch.tensor(threshold) ** 3).clamp(min=0)
        torch.testing.assert_close(layer.weight, value.sign() * cubes ** (1 / 3))
