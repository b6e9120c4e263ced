import numpy as np
import pytest
from scipy import stats

from prunery.runs.report import accuracy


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


@pytest.mark.parametrize(("lost", "gained"), [(18, 18), (30, 15)])
def test_the_images_that_would_tell_do_tell(lost, gained):
    change, limit = accuracy.Change(lost, gained, 300), 3
    times = change.images_to_tell(limit) / 300
    assert change.least < limit < change.most
    for share, tells in (1, True), (0.7, False):
        more = accuracy.Change(*(share * times * count for count in change))
        assert (not more.least < limit < more.most) == tells


@pytest.mark.parametrize(
    ("dense", "right", "collapsed"),
    [(900, 800, False), (900, 600, False), (900, 450, True), (None, 450, False), (300, 260, False)],
)
def test_a_collapse_ends_nearer_to_chance_than_to_the_dense_model(dense, right, collapsed):
    labels = np.arange(1000) % 5
    before, found = (n and (labels + (np.arange(1000) >= n)) % 5 for n in (dense, right))
    assert accuracy.has_collapsed(labels, found, before) == collapsed
