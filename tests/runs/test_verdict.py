"""The verdict decides, agrees with itself, and its next step works as printed."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunery.cli.flags import given_settings
from prunery.cli.parser import build_parser
from prunery.commands.run.next_step import next_step
from prunery.runs.folder import RunFolder
from prunery.runs.report.findings import Step
from prunery.runs.report.summary import size_text
from prunery.runs.report.verdict import deciding, verdict
from prunery.train.recipes.registry import settings_for
from tests.helpers import TINY, follow_next_step, resolved, result_of, write_folder

FAST = {"latency_ms": {"dense_onnxruntime": 2.0, "engine": 1.0}, "speedup_intervals": None}


def scoring(run, *classes, **changes):
    """Each class has its images, the dense model's right answers, and those lost and gained."""
    rows = [
        {"name": name, "images": images, "dense_correct": right, "lost": lost, "gained": gained}
        | {"correct": right - lost + gained}
        for name, (images, right, lost, gained) in zip(("cat", "dog"), classes, strict=True)
    ]
    images = sum(row["images"] for row in rows)
    after, before = (
        100 * sum(r[key] for r in rows) / images for key in ("correct", "dense_correct")
    )
    scores = {"test_images": images, "test_accuracy": after, "dense_test_accuracy": before}
    return replace(RunFolder(run).read_result(), by_class=rows, **scores | FAST | changes)


def goal(**budgets):
    unset = dict.fromkeys(("max_drop", "max_class_drop", "max_ms", "max_size"))
    return {"goal": {"name": "size", "points": [], "stages": ["pruned"]} | unset | budgets}


@pytest.mark.parametrize(
    ("cat", "dog", "changes", "level", "headline"),
    [
        ((500, 450, 5, 5), (500, 450, 5, 5), {}, "good", "Ship: it lost nothing on 1,000 test"),
        ((500, 450, 20, 0), (500, 450, 0, 20), {}, "caution", "Ship: .* It lost more in cat"),
        ((500, 450, 15, 0), (500, 450, 15, 0), {}, "caution", "Measure first: it lost 3.0"),
        ((25, 20, 6, 0), (25, 20, 2, 4), {}, "caution", "Measure first: it lost 8.0 .* too few"),
        ((500, 450, 30, 0), (500, 450, 30, 0), {}, "bad", "Do not ship: it lost 6.0 .* than 3"),
        ((500, 450, 30, 0), (500, 450, 30, 0), goal(max_drop=8), "caution", "Ship: it lost 6.0"),
        ((500, 450, 30, 0), (500, 450, 30, 0), goal(max_size=1e6), "caution", "Ship: it lost 6"),
        ((500, 450, 70, 0), (500, 450, 70, 0), goal(max_size=1e6), "bad", "Do not ship: it lost"),
        ((500, 450, 6, 0), (500, 450, 6, 0), goal(max_drop=1), "caution", "Measure first: .* 1"),
        ((500, 450, 10, 0), (500, 450, 10, 0), goal(max_drop=1), "bad", "Do not ship: .* than 1"),
        ((2000, 1800, 0, 0), (50, 45, 25, 0), {}, "bad", "Do not ship: the class dog lost 50.0"),
        ((990, 990, 0, 0), (10, 0, 0, 0), {}, "bad", "Do not ship: .* never recognises dog"),
        ((990, 990, 0, 0), (2, 0, 0, 0), {}, "caution", "Measure first: .* never recognise dog"),
        ((500, 200, 0, 0), (500, 200, 0, 0), {}, "bad", "Do not ship: .* wrong more often"),
    ],
)
def test_the_call(pruned_run, cat, dog, changes, level, headline):
    said = verdict(scoring(pruned_run, cat, dog, **changes))
    assert (said["level"], bool(re.match(headline, said["headline"]))) == (level, True), said


@pytest.mark.parametrize(
    ("dog", "opening"),
    [((500, 450), "Ship"), ((20, 18), "Measure first"), ((20, 0), "Do not ship")],
)
def test_a_trained_model_is_judged_alone(pruned_run, dog, opening):
    alone = {"command": "train", "dense_test_accuracy": None, "dense_start": None, "recipe": None}
    result = scoring(pruned_run, (50, 40, 0, 0), (*dog, 0, 0), **alone)
    assert verdict(result)["headline"].startswith(f"{opening}: ")


@st.composite
def a_class(draw):
    images = draw(st.integers(1, 2000))
    right = draw(st.integers(0, images))
    return images, right, draw(st.integers(0, right)), draw(st.integers(0, images - right))


@given(a_class(), a_class(), st.sampled_from([{}, goal(max_drop=1), goal(max_size=1e6)]))
def test_only_the_headline_decides_and_only_the_next_step_advises(pruned_run, cat, dog, changes):
    result = scoring(pruned_run, cat, dog, **changes)
    said, step = verdict(result), deciding(result).step
    opening = said["headline"].partition(": ")[0]
    allowed = {"good": ["Ship"], "caution": ["Ship", "Measure first"], "bad": ["Do not ship"]}
    assert opening in allowed[said["level"]]
    assert (step.action == "bench") == (opening == "Ship")
    assert not re.search(r"\b([Ss]hip|Try|Give|Remove|prunery )", " ".join(said["reasons"]))
    assert opening != "Ship" or all(row["correct"] for row in result.by_class)


@pytest.mark.parametrize(
    ("before", "words"), [(1000, "no faster and no smaller"), (2000, "slower")]
)
def test_a_slower_model_is_not_shipped(pruned_run, before, words):
    slow = {"latency_ms": {"engine": 2.0, "dense_onnxruntime": 1.0}, "file_bytes": 1000}
    sound = (500, 450, 0, 0)
    result = scoring(pruned_run, sound, sound, given_bytes=before, **slow, **goal(name="speed"))
    assert re.match(f"Do not ship: .*{words}", verdict(result)["headline"])


@pytest.mark.parametrize(("name", "beaten"), [("speed", True), ("size", False)])
def test_a_larger_but_faster_int8_wins_only_a_run_for_speed(pruned_run, name, beaten):
    int8 = {"int8_file_bytes": 10**6, "int8_test_accuracy": 90}
    int8["latency_ms"] = FAST["latency_ms"] | {"dense_onnxruntime_int8": 0.5}
    sound = (500, 450, 0, 0)
    result = scoring(pruned_run, sound, sound, **int8, **goal(name=name))
    assert (deciding(result).step.action == "int8") == beaten


def test_a_limit_just_missed_is_told_even_under_a_worse_headline(pruned_run):
    sound, changes = (500, 450, 0, 0), {"file_bytes": 1313, "collapsed": True, "experiment": None}
    said = verdict(scoring(pruned_run, sound, sound, **changes, **goal(max_size=1300)))
    assert "collapsed" in said["headline"]
    assert "1,313 bytes, 1.0% over --max-size 1,300 bytes" in " ".join(said["reasons"])


def test_the_nearest_model_is_nearest_to_the_budget_that_was_given(pruned_run):
    alike = {"fits": False, "file_bytes": 1, "latency_ms": 1}
    points = [
        alike | {"name": "leg-1", "drop": 0.0, "class_drop": 30.0},
        alike | {"name": "leg-2", "drop": 0.5, "class_drop": 2.01},
        alike | {"name": "leg-3", "drop": 0.0, "class_drop": 0.0, "fault": "It is far off."},
    ]
    sound, asked = (500, 450, 0, 0), goal(max_class_drop=1, points=points, stages=[])
    result = scoring(pruned_run, sound, sound, stage="dense", **asked)
    assert "--max-class-drop 2.1. stages/leg-2.prunery" in verdict(result)["reasons"][0]


def test_a_run_that_trained_nothing_is_measured_against_what_it_was_given(cli, npz, pruned_run):
    words = f"prune {TINY} --dataset {npz} --weights {pruned_run} --max-size 1MB --quantize none"
    printed, result = cli(f"{words} --out o").out, result_of("o")
    given_size = size_text((pruned_run / "model.prunery").stat().st_size)
    assert re.search(rf"File +{given_size} +\S+ KB +about the same", printed)
    assert re.search(r"Weights +164 +164 +0.00% removed", printed)
    assert result["verdict"]["headline"].startswith("Do not ship: this run gained nothing")
    sound = (500, 450, 0, 0)
    assert verdict(scoring("o", sound, sound, file_bytes=1))["level"] == "caution"


def test_an_onnx_file_is_the_size_to_beat(cli, npz, pruned_run):
    cli(f"export {pruned_run} --out m.onnx")
    cli(f"prune {TINY} --arch m.onnx --dataset {npz} --epochs 1 --out o")
    assert result_of("o")["given_bytes"] == Path("m.onnx").stat().st_size


def test_measuring_first_works_as_printed_from_an_awkward_folder(cli, pruned_run):
    out = Path("it's $HOME; (b)")
    shutil.copytree(pruned_run, out, ignore=shutil.ignore_patterns("result.json"))
    printed = cli(["prune", "--config", out / "config.yaml", "--out", out]).out
    assert "\nMeasure first: " in printed
    write_folder(".", [("new-images", "train")])
    assert "on 60 images" in follow_next_step(cli, printed).out


def test_shipping_works_as_printed(cli, pruned_run):
    result = scoring(pruned_run, (500, 450, 0, 0), (500, 450, 0, 0))
    step = next_step(
        deciding(result).step, settings_for("prune", {}), RunFolder(pruned_run), result
    )
    assert step["command"] == f"prunery bench {pruned_run}"


def test_a_repeated_command_keeps_every_setting_that_was_given(npz, pruned_run):
    values = {"arch": "tests.nets:tiny", "dataset": str(npz), "seed": 3, "goal": "size"}
    values |= {"image_size": (8, 12), "mean": (-0.5, 1e-7, 0.5), "std": (1, 1, 1), "augment": False}
    values |= {"classes": ("-a", "b, c", "$d"), "exclude": ("3.*",), "max_size": "1.5KB"}
    result, step = RunFolder(pruned_run).read_result(), Step("", "again", longer=("epochs",))
    printed = next_step(step, resolved("prune", values), RunFolder("o"), result)["command"]
    arguments = build_parser()[0].parse_args(shlex.split(printed)[1:])
    assert given_settings(arguments) == settings_for("prune", values | {"epochs": 40})
