from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from prunery.reports import accuracy
from prunery.reports.verdict import verdict
from prunery.runs.folder import RunFolder


def verdict_with(run, **changes):
    return verdict(replace(RunFolder(run).read_result(), **changes))


@pytest.mark.parametrize(("correct", "total"), [(0, 5), (5, 5), (81, 263)])
def test_intervals_agree_with_scipy(correct, total):
    expected = stats.binomtest(correct, total).proportion_ci(method="wilson")
    assert accuracy.wilson_interval(correct, total) == pytest.approx(
        100 * np.array(expected), abs=1e-4
    )


def test_the_interval_of_a_change_covers_the_truth():
    draws = np.random.default_rng(0).multinomial(300, [0.08, 0.03, 0.89], 2000)
    intervals = np.array([accuracy.change_interval(lost, gained, 300) for lost, gained, _ in draws])
    assert 0.93 < ((intervals[:, 0] < -5) & (intervals[:, 1] > -5)).mean() < 0.975
    assert accuracy.change_interval(0, 4, 4)[1] == -accuracy.change_interval(4, 0, 4)[0] == 100


def test_always_naming_the_commonest_class_is_chance():
    labels = (np.arange(200) < 10).astype(int)
    assert accuracy.at_chance(labels, 0 * labels)
    assert not accuracy.at_chance(labels, labels)


def test_the_verdict_names_a_class_that_paid_and_a_missing_speed_up(pruned_run):
    rows = [
        {"name": name, "images": 500, "lost": lost, "gained": 20 - lost}
        for name, lost in (("cat", 20), ("dog", 0), ("owl", 10))
    ]
    said = verdict_with(
        pruned_run,
        by_class=rows,
        test_images=1500,
        latency_ms={"dense_onnxruntime": 1, "engine": 1.02},
    )
    assert "some classes paid" in said["headline"]
    assert said["reasons"][1].endswith("explains: cat (-4.0).")
    assert "no faster" in said["reasons"][-1]


@pytest.mark.parametrize(("lost", "level"), [(50, "caution"), (110, "caution"), (130, "bad")])
def test_a_heavy_loss_is_not_offered_for_shipping(pruned_run, lost, level):
    rows = [{"name": "cat", "images": 1000, "lost": lost, "gained": 0}]
    scores = {"test_images": 1000, "dense_test_accuracy": 90, "test_accuracy": 90 - lost / 10}
    said = verdict_with(pruned_run, **scores, by_class=rows)
    assert said["level"] == level
    assert ("Ship it" in said["headline"]) == (level == "caution")


def test_a_small_overall_loss_does_not_hide_a_class_that_paid(pruned_run):
    rows = [
        {"name": name, "images": 500, "lost": lost, "gained": 0}
        for name, lost in (("cat", 30), ("dog", 0))
    ]
    scores = {"test_images": 1000, "dense_test_accuracy": 90, "test_accuracy": 87}
    said = verdict_with(pruned_run, **scores, by_class=rows)
    assert "3.0 points, and more in some classes" in said["headline"]


def test_a_fall_on_a_small_test_set_is_never_called_held(pruned_run):
    rows = [
        {"name": "cat", "images": 25, "lost": 12, "gained": 0},
        {"name": "dog", "images": 25, "lost": 2, "gained": 6},
    ]
    scores = {"test_images": 50, "dense_test_accuracy": 80, "test_accuracy": 64}
    said = verdict_with(pruned_run, **scores, by_class=rows)
    assert said["level"] == "caution"
    assert "It lost 16.0 here, but the test set is too small to tell" in said["headline"]
    assert "held" not in said["headline"]
