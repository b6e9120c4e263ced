"""Budgets in time and bytes, against plain loops."""

import numpy as np
import pytest
import torch
from torch import nn

from prunery.importers.capture.capture import capture
from prunery.pruning import GeometricSchedule
from prunery.pruning.by_cost import CostBudget, CostLimit, CostPruner
from prunery.pruning.costs import Costs, Price, Rates, time_costs
from prunery.pruning.scope import prunable_weights
from prunery_runtime.graph.fold import fold
from tests.nets import head


def cost_by_hand(costs, scores, threshold):
    rows = ((costs.prices[n], int((row >= threshold).sum())) for n in scores for row in scores[n])
    return sum(price.weight * kept + price.channel * (kept > 0) for price, kept in rows)


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_is_the_lowest_that_keeps_both_limits(seed):
    torch.manual_seed(seed)
    last = torch.rand(6, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    scores = {"a": last**3, "b": torch.rand(9, 20) ** 3}
    time = Costs(0, {"a": Price(9, 30), "b": Price(1, 2)})
    size = Costs(0, dict.fromkeys(scores, Price(2, 3)))
    limits = [CostLimit(time, 300 + 200 * seed), CostLimit(size, 450, scale=1.5)]
    masks = dict(zip(scores, CostBudget(time, limits, 0.9, 0).masks(scores, 0.9), strict=True))
    assert all(each.costs.of_weights(masks) <= each.most / each.scale for each in limits)
    removed = max(scores[name][~masks[name]].max() for name in scores)
    assert all(scores[name][masks[name]].min() > removed for name in scores)
    assert any(cost_by_hand(each.costs, scores, 0.999 * removed) > each.room for each in limits)


def test_speed_thins_the_layer_with_the_larger_plane_and_empties_none():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.AvgPool2d(8), nn.Conv2d(8, 8, 1), head(8))
    model[2].weight.data = model[0].weight.data.clone()
    where = fold(capture(model, torch.zeros(1, 8, 32, 32))), prunable_weights(model)
    vectors = time_costs(*where, np.dtype("int16"), 64, Rates(0, 0, 1e6, 0, 0, 0)).prices
    assert (vectors["0"].weight, vectors["2"].weight) == pytest.approx((32, 1))
    costs = time_costs(*where, np.dtype("int16"), 64)
    limits = [CostLimit(costs, 0.1 * costs.of_dense(where[1]))]
    budget = CostBudget(costs, limits, 0.9)
    pruner = CostPruner(model, GeometricSchedule(0.9, 1), costs, 0.25, limits, budget=budget)
    pruner.after_step()
    assert 0 < model[0].weight.count_nonzero() < model[2].weight.count_nonzero() / 2
    assert 0.9 <= budget.removed({name: w != 0 for name, w in where[1].items()}) < 0.93
