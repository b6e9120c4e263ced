import copy
import gc
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import prunery
from prunery.pruning import CubicSchedule, GradualPruner, StraightThroughPruner, criteria
from prunery.pruning.budget import keep_masks
from tests.helpers import weights_of
from tests.nets import tiny

PRUNERS = [GradualPruner, StraightThroughPruner]
TOTAL = len(weights_of(tiny()))


def train(model, pruner, steps, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(6, 3, 4, 4)), torch.arange(6) % 3).backward()
        pruner.before_step()
        optimizer.step()
        pruner.after_step()


def zeros(model):
    return weights_of(model) == 0


@given(st.lists(st.lists(st.integers(0, 3), min_size=1), min_size=1), st.integers(0, 99))
def test_the_threshold_is_a_stable_sort(layers, percent):
    flat = [score for layer in layers for score in layer]
    removed = sorted(range(len(flat)), key=flat.__getitem__)[
        : math.floor(len(flat) * Fraction(percent, 100))
    ]
    masks = keep_masks([torch.tensor(layer) for layer in layers], percent / 100)
    assert torch.cat(masks).tolist() == [place not in removed for place in range(len(flat))]


def test_more_than_two_to_the_24_weights():
    layer = nn.Linear(4099, 4099)
    prunery.prune_weights(layer, 0.9995)
    assert int(zeros(layer).sum()) == 4099**2 * 9995 // 10000


@pytest.mark.filterwarnings("ignore:Pruning has emptied")
def test_mostly_zero_snip_scores_still_give_the_exact_count():
    model = tiny()
    pruner = GradualPruner(model, CubicSchedule(0.3, 1), criteria.snip)
    model(torch.zeros(2, 3, 4, 4)).sum().backward()
    pruner.after_step()
    assert int(zeros(model).sum()) == TOTAL * 3 // 10


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, lambda p: torch.optim.SGD(p, 0.05, momentum=0.9)]
)
def test_optimiser_state_cannot_revive_a_hard_pruned_weight(kind):
    model = tiny()
    optimizer = kind(model.parameters())
    train(model, prunery.pruning.Pruner(), 3, optimizer)
    pruner = GradualPruner(model, CubicSchedule(0.7, 5))
    for _ in range(8):
        before = zeros(model)
        train(model, pruner, 1, optimizer)
        assert zeros(model)[before].all()


@pytest.mark.parametrize("kind", PRUNERS)
@pytest.mark.parametrize("steps", [1, 3, 41])
def test_the_target_is_exact_however_short_the_run(kind, steps):
    model = tiny()
    train(model, kind(model, CubicSchedule(0.83, steps, interval=100)), steps)
    assert int(zeros(model).sum()) == TOTAL * 83 // 100


@pytest.mark.parametrize("kind", PRUNERS)
def test_the_ramp_starts_from_a_sparse_start(kind):
    model = prunery.prune_weights(tiny(), 0.7)
    before = zeros(model)
    train(model, kind(model, CubicSchedule(0.9, 10, ramp_end=1)), 1)
    assert zeros(model).float().mean() == pytest.approx(0.9 - 0.2 * 0.9**3, abs=0.003)
    assert kind is StraightThroughPruner or zeros(model)[before].all()


def test_an_emptied_layer_is_named_and_a_floor_prevents_it():
    model = tiny()
    model[0][0].weight.data *= 1e-6
    floored, by_default = copy.deepcopy(model), copy.deepcopy(model)
    StraightThroughPruner(by_default, CubicSchedule(0.5, 1)).after_step()
    assert int(by_default[0][0].weight.count_nonzero()) == TOTAL // 2 // 6
    with pytest.warns(prunery.PruneryWarning, match="emptied 0.0"):
        prunery.prune_weights(model, 0.5, floor=0)
    StraightThroughPruner(floored, CubicSchedule(0.5, 1), floor=7).after_step()
    assert int(floored[0][0].weight.count_nonzero()) == 7
    assert int(zeros(floored).sum()) == TOTAL // 2


@pytest.mark.parametrize("kind", PRUNERS)
def test_copies_and_exports_in_mid_pruning_and_flat_memory(kind):
    def live_tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model = tiny()
    pruner = kind(model, CubicSchedule(0.8, 210, ramp_end=1, interval=1))
    train(model, pruner, 10)
    assert torch.equal(weights_of(copy.deepcopy(model)), weights_of(model))
    prunery.save(model, torch.zeros(1, 3, 4, 4), "m")
    before = live_tensors()
    train(model, pruner, 200)
    assert live_tensors() <= before


def test_wanda_against_a_plain_loop():
    conv, images = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), torch.randn(5, 4, 6, 6)
    scores = criteria.Wanda(conv, [images])("", conv.weight)
    padded = nn.functional.pad(images, (1, 1, 1, 1))
    for out, channel, y, x in [(0, 0, 0, 0), (2, 1, 1, 2), (4, 1, 2, 0)]:
        seen = padded[:, out // 3 * 2 + channel, y : y + 6 : 2, x : x + 6 : 2]
        expected = conv.weight[out, channel, y, x].abs() * seen.square().mean().sqrt()
        torch.testing.assert_close(scores[out, channel, y, x], expected)


def test_no_layer_or_class_is_starved_unless_the_floor_is_taken_away():
    def pruned(**options):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(50, 40), nn.Linear(40, 10))
        layers[1].weight.data *= 0.01
        layers[1].weight.data[:, 0] = 1
        layers[1].weight.data[3] *= 1e-6
        return prunery.prune_weights(layers, 0.8, **options)

    assert [int(layer.weight.count_nonzero()) for layer in pruned()] == [380, 100]
    assert pruned()[1].weight.any(1).all()
    assert int(pruned(floor=0)[1].weight.count_nonzero()) == 9
