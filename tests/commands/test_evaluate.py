"""Scoring a model file that no run made: it may name no classes, or give one score."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import prunery
from prunery_runtime.graph.model_file import read_model, write_model
from tests.helpers import blobs, write_folder


@pytest.fixture
def scored(cli, pruned_run):
    write_model(replace(read_model(pruned_run / "model.prunery"), classes=None), "m.prunery")

    def score(*names, without=None, status=0):
        root = write_folder("d", [("", "train")], names)
        if without:
            shutil.rmtree(root / without)
        printed = cli("eval m.prunery --dataset d --split all --json", status)
        return json.loads(printed.out).get("accuracy") if printed.out else None, printed.err

    return score


@pytest.mark.parametrize(
    ("names", "gone"), [("012", "0"), ("012", "1"), (["00", "01", "02"], "00")]
)
def test_a_missing_class_does_not_shift_the_others(scored, names, gone):
    accuracy, warned = scored(*names, without=gone)
    assert accuracy == 100
    assert "outputs with their numbers" in warned


@pytest.mark.parametrize("names", ["012", "123", "abc"])
def test_a_whole_set_goes_in_order_without_a_word(scored, names):
    assert scored(*names) == (100, "")


@pytest.mark.parametrize(
    ("names", "gone", "message"),
    [
        (["8", "9", "10"], None, "do not show which are the dataset's 3 (10, 8, 9)"),
        ("123", "3", "do not show which"),
        ("abc", "b", "do not show which"),
        ("acb", None, "33% with the dataset's in their own order, and 100% if they are a, c, b"),
    ],
)
def test_an_order_that_the_answers_do_not_bear_out_is_refused(scored, names, gone, message):
    said = scored(*names, without=gone, status=2)[1]
    assert message in said and "--classes" in said


def test_numbers_sorted_as_text_are_taken_so_if_the_answers_bear_it_out(scored):
    accuracy, said = scored("10", "8", "9")
    assert accuracy == 100 and "in this order: 10, 8, 9" in said


def test_a_model_that_names_its_classes_is_scored_however_badly(cli, pruned_run):
    write_folder("d", [("", "test")], ["green", "blue", "red"])
    printed = cli(f"eval {pruned_run} --dataset d --split all")
    assert "Accuracy: 0.00%" in printed.out and "no better than chance" in printed.err


def save_colours(weight, *ending):
    """A model whose scores are sums of an image's mean colours."""
    layer = nn.Conv2d(3, len(weight), 1, bias=False)
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)[..., None, None]
    model = nn.Sequential(layer, *ending)
    prunery.save(model, torch.rand(1, 3, 8, 8), "m.prunery", preprocess=prunery.Preprocess())
    write_folder("d", [("", "test")], "012")


@pytest.mark.parametrize("ending", [[], [nn.Flatten()], [nn.Flatten(), nn.Sigmoid()]])
def test_one_output_chooses_between_two_classes(cli, ending):
    save_colours([[-1, 1, 0]], nn.AdaptiveAvgPool2d(1), *ending)
    shutil.rmtree("d/2")
    assert "Accuracy: 100.00%" in cli("eval m.prunery --dataset d --split all").out


def test_scores_left_as_planes_count_but_maps_do_not(cli):
    save_colours(torch.eye(3).tolist(), nn.AdaptiveAvgPool2d(1))
    assert "Accuracy: 100.00%" in cli("eval m.prunery --dataset d --split all").out
    save_colours(torch.eye(3).tolist())
    assert "not class scores" in cli("eval m.prunery --dataset d", 2).err


def save_mislabelled():
    """Photos of one colour each, all in the folder of red. The more colour, the surer."""
    save_colours((8 * torch.eye(3)).tolist(), nn.AdaptiveAvgPool2d(1))
    write_model(replace(read_model("m.prunery"), classes=("red", "=green", "007")), "m.prunery")
    Path("e/red").mkdir(parents=True)
    Path("e/007").mkdir()
    stripes = np.indices((8, 8))[0, ..., None] % 2 * 40
    colours = {"red/right": (200, 0, 0), "007/right": (0, 0, 200), "red/faint": (0, 8, 0)}
    colours |= {f"red/blue{n:02}": (0, 0, 60 + 10 * n) for n in range(11)}
    for name, colour in colours.items():
        Image.fromarray((stripes + colour).astype(np.uint8)).save(f"e/{name}.png")


def test_the_surest_mistakes_come_first(cli):
    save_mislabelled()
    scores = json.loads(cli("eval m.prunery --dataset e --split all --json --jsonl w.jsonl").out)
    wrong = scores["wrong"]
    blues = [f"red/blue{n:02}.png" for n in reversed(range(11))]
    assert [each["image"] for each in wrong] == [*blues, "red/faint.png"]
    assert [each["answer"] for each in wrong] == ["007"] * 11 + ["=green"]
    assert {each["label"] for each in wrong} == {"red"}
    assert wrong[0]["probability"] == pytest.approx(1 / (1 + 2 * np.exp(-8 * 160 / 255)), 1e-4)
    assert [each["sure"] for each in wrong] == [True] * 11 + [False] and scores["not_sure"] == 1
    assert [*map(json.loads, Path("w.jsonl").read_text().splitlines())] == wrong


def test_a_terminal_gets_some_mistakes_and_a_file_all(cli):
    save_mislabelled()
    printed = cli("eval m.prunery --dataset e --split all").out
    assert printed.count(".png") == 10 and "10 of 12 mistakes" in printed
    assert "Not sure: 1 of the answers. Of the other 13, 15.38% are right." in printed
    printed = cli("eval m.prunery --dataset e --split all --csv -")
    header, *rows = csv.reader(printed.out.splitlines())
    assert header == ["image", "label", "answer", "probability", "sure"]
    assert [row[2::2] for row in rows] == [["'007", "sure"]] * 11 + [["'=green", "not sure"]]
    assert "Accuracy: 14.29%" in printed.err


def test_a_wrong_image_of_an_array_is_named_by_its_array_and_row(cli, pruned_run):
    arrays = blobs()
    arrays["y_train"][4] = arrays["y_test"][4] = 0
    np.savez("d.npz", **arrays)
    wrong = json.loads(cli(f"eval {pruned_run} --dataset d.npz --split all --json").out)["wrong"]
    assert {each["image"] for each in wrong} == {"train image 4", "test image 4"}
