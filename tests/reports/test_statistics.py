import csv
import io

import numpy as np
import pytest
from scipy import stats

from prunery.reports import accuracy
from prunery.reports.cells import Cell, Condition
from prunery.reports.margins import find_margins, find_regimes
from prunery.reports.published import published_accuracy
from prunery.reports.tables import Table, as_csv, as_latex, as_markdown
from prunery.reports.verdict import verdict
from tests.helpers import result_of


def cell(sparsity, method, *accuracies):
    condition = Condition("torchvision:resnet34", "cifar10", "magnitude", sparsity)
    return Cell(condition, method, method, dict(enumerate(accuracies, 1)))


CELLS = [
    *(
        cell(0.9, "iterative", 90, 92, 94),
        cell(0.9, "bacp", 90, 91, 92),
        cell(0.9, "ce-only", 89, 89, 89),
    ),
    *(
        cell(0.99, "iterative", 72, 60, 60),
        cell(0.99, "bacp", 70, 70, 70),
        cell(0.99, "ce-only", 68, 68, 68),
    ),
    *(cell(0.995, "iterative", 50, 50, 50), cell(0.995, "bacp", 51, 48, 48)),
    *(cell(0.999, "iterative", 30, 30, 30), cell(0.999, "bacp", 50, 50, 50)),
    *(cell(0.9995, "iterative", 10, 10, 10), cell(0.9995, "bacp", 10, 11, 12)),
]


def test_cells_margins_and_their_parts():
    assert (CELLS[0].mean, CELLS[0].deviation, cell(0.5, "bacp", 3).deviation) == (92, 2, None)
    margins = find_margins(CELLS)
    assert [m.points for m in margins] == [-1, 6, -1, 20, 1]
    assert [(m.from_augmentation, m.from_objective) for m in margins[:3]] == [
        (-3, 2),
        (4, 2),
        (None, None),
    ]
    assert [m.at_chance for m in margins] == [False] * 4 + [True]
    assert [published_accuracy(each) for each in CELLS[7:10]] == [None, 76.32, 81.65]


def test_regimes_with_and_without_held_out_seeds():
    found = {
        (r.name, r.held_out): (r.cells, r.margin, round(r.win_rate))
        for r in find_regimes(find_margins(CELLS))
    }
    assert found == {
        ("damaged", False): (3, 6, 67),
        ("intact", False): (1, -1, 0),
        ("all", False): (4, 2.5, 50),
        ("damaged", True): (2, 9, 50),
        ("between", True): (1, 10, 100),
        ("intact", True): (1, -1.5, 0),
        ("all", True): (4, 4.25, 50),
    }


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


def test_always_naming_the_commonest_class_is_chance():
    labels = (np.arange(200) < 10).astype(int)
    assert accuracy.at_chance(labels, 0 * labels)
    assert not accuracy.at_chance(labels, labels)


def test_the_verdict_names_a_class_that_paid_and_a_missing_speed_up(pruned_run):
    rows = [
        {"name": name, "images": 500, "lost": lost, "gained": 20 - lost}
        for name, lost in (("cat", 20), ("dog", 0), ("owl", 10))
    ]
    said = verdict(result_of(pruned_run) | {"by_class": rows, "test_images": 1500, "speedup": 0.98})
    assert "some classes paid" in said["headline"]
    assert said["reasons"][1].endswith("explains: cat (-4.0).")
    assert "no faster" in said["reasons"][-1]


@pytest.mark.parametrize(("lost", "level"), [(50, "caution"), (300, "bad")])
def test_a_heavy_loss_is_not_offered_for_shipping(pruned_run, lost, level):
    rows = [{"name": "cat", "images": 1000, "lost": lost, "gained": 0}]
    scores = {"test_images": 1000, "dense_test_accuracy": 90, "test_accuracy": 90 - lost / 10}
    said = verdict(result_of(pruned_run) | scores | {"by_class": rows})
    assert said["level"] == level
    assert ("Ship it" in said["headline"]) == (level == "caution")


def test_a_small_overall_loss_does_not_hide_a_class_that_paid(pruned_run):
    rows = [
        {"name": name, "images": 500, "lost": lost, "gained": 0}
        for name, lost in (("cat", 30), ("dog", 0))
    ]
    scores = {"test_images": 1000, "dense_test_accuracy": 90, "test_accuracy": 87}
    said = verdict(result_of(pruned_run) | scores | {"by_class": rows})
    assert "3.0 points, and more in some classes" in said["headline"]


def test_names_stay_text_in_every_format():
    table = Table("t", "T", "", ("Model", "Margin"), [("=1+a_b|<c>%\\", -1.5)])
    assert list(csv.reader(io.StringIO(as_csv(table).decode("utf-8-sig"))))[1] == [
        "'=1+a_b|<c>%\\",
        "-1.5",
    ]
    assert r"| =1+a\_b\|\<c\>%\\ | -1.50 |" in as_markdown(table)
    assert r"=1+a\_b\textbar{}\textless{}c\textgreater{}\%\textbackslash{} & -1.50" in as_latex(
        table
    )
