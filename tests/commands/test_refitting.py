"""`prune` re-fits a learnt start that it prunes with AdamW."""

import math

import pytest
from torch import nn

import prunery
from prunery.importers.models.working_copy import copy_of
from prunery.train.recipes.refitting import Refitter
from prunery.train.step import TrainingStep
from tests.commands.test_fine_tuning import IMAGES, depthwise
from tests.helpers import lived_in, result_of
from tests.nets import tiny

OPTIONS = {"batch_size": 16, "seed": 1, "tensorboard": False, "dense_epochs": 1}


@pytest.fixture
def cuts(monkeypatch):
    """The fractions that each re-fit removed."""
    seen, cut = [], Refitter.cut

    def noting(self, budget, removed, *ranking, **named):
        seen.append(removed)
        cut(self, budget, removed, *ranking, **named)

    monkeypatch.setattr(Refitter, "cut", noting)
    return seen


def run(model, npz, out="run", **asked):
    prunery.prune(copy_of(model), npz, out=out, **OPTIONS | asked)
    return result_of(out)


def with_a_layer_run_twice():
    model, shared = depthwise(), nn.Conv2d(16, 16, 1)
    return nn.Sequential(*model[:3], shared, shared, *model[3:])


def test_a_sparsity_is_met_exactly_and_a_resumed_run_has_the_same_bits(npz, cuts, monkeypatch):
    model = lived_in(depthwise(), IMAGES)
    whole = run(model, npz, epochs=3, sparsity=0.9)
    assert len(cuts) == 3 and cuts == sorted(cuts) and cuts[-1] == 0.9
    assert whole["sparsity"] == pytest.approx(0.9, abs=2e-4) and whole["test_accuracy"] > 90
    step = TrainingStep.__call__

    def failing(self, *arguments):
        step(self, *arguments)
        if len(cuts) == 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingStep, "__call__", failing)
        run(model, npz, "again", epochs=3, sparsity=0.9)
    assert (
        run(model, npz, "again", epochs=3, sparsity=0.9)["weights_digest"]
        == whole["weights_digest"]
    )
    assert len(cuts) == 7


@pytest.mark.parametrize(
    ("make", "asked"), [(tiny, {}), (depthwise, {"refit": False}), (with_a_layer_run_twice, {})]
)
def test_other_runs_keep_the_straight_through_pruner(npz, cuts, make, asked):
    result = run(lived_in(make(), IMAGES), npz, epochs=1, sparsity=0.5, **asked)
    assert not cuts and result["sparsity"] == pytest.approx(0.5, abs=2e-3)


def test_an_epoch_that_diverges_at_a_cut_is_trained_again(npz, monkeypatch):
    calls, cut = [], Refitter.cut

    def diverging(self, *arguments):
        calls.append(None)
        if len(calls) == 2:
            self.model.get_parameter(next(iter(self.weights)) + ".weight").data.fill_(math.inf)
        cut(self, *arguments)

    monkeypatch.setattr(Refitter, "cut", diverging)
    result = run(lived_in(depthwise(), IMAGES), npz, epochs=2, sparsity=0.8)
    assert len(calls) == 3 and result["sparsity"] == pytest.approx(0.8, abs=2e-4)


def test_a_limit_of_time_is_met_with_little_to_spare(npz, cuts, weighing_clock):
    result = run(lived_in(depthwise(), IMAGES), npz, epochs=3, max_ms=1000)
    assert len(cuts) >= 3 and result["test_accuracy"] > 90
    assert 750 < result["goal"]["points"][-1]["latency_ms"] <= 1000


@pytest.mark.parametrize("asked", [{"max_drop": 5}, {"goal": "size", "sparsity": 0.6}])
def test_a_goal_is_reached_by_refitting(npz, cuts, asked):
    result = run(lived_in(depthwise(), IMAGES), npz, epochs=2, **asked)
    assert cuts and result["sparsity"] > 0.599 and result["test_accuracy"] > 90
