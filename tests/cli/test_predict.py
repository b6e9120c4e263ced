"""`predict` on files and folders, and the files that it writes."""

import csv
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import prunery
from prunery.commands import predict
from prunery.runs.spreadsheet import as_text
from prunery_runtime.graph.model_file import read_model, write_model

CLASSES = ("red", "=cmd|x", "007")
RED, GREEN, BLUE = (200, 40, 0), (0, 200, 40), (40, 0, 200)


@pytest.fixture(autouse=True)
def model():
    """`m`, whose logits are eight times a photo's mean colours."""
    layer = nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = 8 * torch.eye(3)[..., None, None]
    net = nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    prunery.save(net, torch.rand(1, 3, 8, 8), "m", CLASSES, prunery.Preprocess())


def photo(name, colour=RED, stripes=40):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.indices((8, 8))[0, ..., None] % 2 * stripes + colour
    Image.fromarray(pixels.astype(np.uint8)).save(name, "PNG")


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def images_in(printed):
    return [each["image"] for each in json.loads(printed.out)]


def test_folders_are_walked_in_order_without_their_clutter(cli, monkeypatch):
    wanted = ["d/a/deep/2.png", "d/b.JPG", "d/c/1.png"]
    for name in [*wanted, "d/._b.JPG", "d/.hidden/3.png", "d/__MACOSX/4.png", "z.png"]:
        photo(name)
    Path("d/notes.txt").write_text("no photo")
    Path("d/c/loop").symlink_to("..")
    assert images_in(cli("predict m z.png d --json")) == ["z.png", *wanted]
    monkeypatch.chdir("d/c")
    assert images_in(cli("predict ../../m . --json")) == ["1.png"]


def test_an_empty_folder_is_named(cli):
    Path("empty").mkdir()
    photo("a.png")
    assert "no photos in empty" in cli("predict m empty", 2).err
    assert "no photos in empty" in cli("predict m empty a.png").err
    assert "a.png" not in cli(["predict", "m", ""], 2).out


def test_the_top_classes_come_in_order_with_the_softmax(cli):
    photo("a.png", BLUE)
    (plain,) = json.loads(cli("predict m a.png --json").out)
    assert [*plain] == ["image", "label", "probability", "index", "sure"]
    (found,) = json.loads(cli("predict m a.png --top 9 --json --csv a.csv").out)
    powers = np.exp(8 * np.array([200, 40, 0]) / 255)
    assert [each["index"] for each in found["top"]] == [2, 0, 1]
    assert [each["probability"] for each in found["top"]] == pytest.approx(powers / powers.sum())
    assert found == plain | {"top": found["top"]}
    (row,) = rows_of("a.csv")
    assert [row["label"], row["label_2"], row["label_3"]] == ["'007", "red", "'=cmd|x"]
    assert float(row["probability_2"]) == pytest.approx(powers[1] / powers.sum(), abs=1e-6)
    lines = cli("predict m a.png --top 2").out.splitlines()[2:]
    assert [line.split()[-2] for line in lines] == ["007", "red"]


def test_not_sure_stands_beside_the_best_guess(cli):
    photo("blank.png", RED, stripes=0)
    photo("clear.png")
    blank, clear = cli("predict m blank.png clear.png").out.splitlines()[2:]
    assert "red" in blank and blank.endswith("not sure") and "sure" not in clear
    cli("predict m blank.png clear.png --csv a.csv")
    assert [(row["label"], row["sure"]) for row in rows_of("a.csv")] == [
        ("red", "not sure"),
        ("red", "sure"),
    ]


def test_unreadable_photos_keep_their_place_and_the_rest_go_on(cli, monkeypatch):
    monkeypatch.setattr(predict, "_PHOTOS_AT_ONCE", 2)
    for number in range(7):
        photo(f"d/{number}.png", (RED, GREEN, BLUE)[number % 3])
    Path("d/0.png").write_bytes(b"")
    Path("d/1.png").write_bytes(Path("d/1.png").read_bytes()[:-30])
    Path("d/4.png").rename("d/4.heic")
    printed = cli("predict m d gone.png --threads 1 --jsonl - --csv a.csv", 1)
    records = [*map(json.loads, printed.out.splitlines())]
    assert [each["index"] for each in records] == [None, None, 2, 0, None, 2, 0, None]
    faults = [each["error"] for each in records if "error" in each]
    for fault, cause in zip(faults, ("empty", "truncated", "Convert it", "no image"), strict=True):
        assert cause in fault and fault in printed.err and os.getcwd() not in fault
    assert [row["error"] for row in rows_of("a.csv") if not row["label"]] == faults
    assert "None of the 2" in cli("predict m d/0.png d/1.png --csv b.csv", 2).err
    assert not Path("b.csv").exists()


def test_a_locked_folder_is_named_and_the_rest_go_on(cli, monkeypatch):
    def scandir(folder):
        # No mode would keep root out.
        if Path(folder).name == "{locked}":
            raise PermissionError
        return original(folder)

    photo("d/{locked}/a.png")
    photo("d/open/b.png")
    original = os.scandir
    monkeypatch.setattr(os, "scandir", scandir)
    read, locked = json.loads(cli("predict m d --json", 1).out)
    assert read["label"] == "red" and locked["error"].endswith(" folder d/{locked}.")
    assert "no permission" in cli("eval m --dataset d", 2).err


@pytest.mark.parametrize("flag", ["--csv", "--jsonl"])
def test_no_file_is_replaced(cli, flag):
    photo("d/a.png")
    Path("labels.csv").write_text("image,label\nd/a.png,red\n")
    Path("link").symlink_to("nowhere")
    cli(f"predict m d {flag} earlier")
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for name in ("d/a.png", "labels.csv", "m", "earlier", "d", "link"):
        assert "replaces no file" in cli(f"predict m d {flag} {name}", 2).err
    assert "no writable folder" in cli(f"predict m d {flag} labels.csv/a", 2).err
    assert files == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    Path("empty").touch()
    cli(f"predict m d {flag} empty")
    assert Path("empty").read_bytes() == Path("earlier").read_bytes()


@pytest.mark.parametrize("flags", ["--csv - --jsonl -", "--csv - --json", "--csv a --jsonl ./a"])
def test_two_outputs_cannot_share_a_place(cli, flags):
    photo("a.png")
    assert cli(f"predict m a.png {flags}", 2).out == ""


def test_answers_among_the_photos_are_labels_only_if_they_are_named(cli):
    write_model(replace(read_model("m"), classes=("red", "green", "blue")), "m")
    photo("d/1.png", RED)
    photo("d/2.png", GREEN)
    cli("predict m d --csv d/answers.csv")
    assert "Accuracy" not in cli("eval m --dataset d --split all", 2).out
    assert "100.00%" in cli("eval m --dataset d/answers.csv --split all").out
    Path("d/labels.csv").write_text("image,label\n1.png,red\n2.png,blue\n")
    cli("eval m --dataset d --split all --csv d/mistakes.csv")
    printed = cli("eval m --dataset d --split all")
    assert "Accuracy: 50.00%" in printed.out and "answers.csv, mistakes.csv" in printed.err


def test_corrected_answers_are_read_without_their_apostrophes(cli):
    write_model(replace(read_model("m"), classes=("1", "2", "3")), "m")
    for name, colour in {"=a.png": RED, "b.png": GREEN, "c.png": BLUE}.items():
        photo(name, colour)
    cli("predict m . --top 2 --csv a.csv")
    Path("a.csv").write_bytes(Path("a.csv").read_bytes().replace(b"c.png,'3", b"c.png,2"))
    scores = json.loads(cli("eval m --dataset a.csv --split all --json").out)
    assert [(row["images"], row["correct"]) for row in scores["by_class"]] == [
        (1, 1),
        (2, 1),
        (0, 0),
    ]


@pytest.mark.parametrize("mark", [";", "\t"])
def test_a_spreadsheet_with_another_separator_finds_no_formula(cli, mark):
    photo(name := f"a{mark}=1+1.png")
    cli("predict m . --csv a.csv")
    assert rows_of("a.csv")[0]["image"] == name
    cells = csv.reader(Path("a.csv").read_text("utf-8").splitlines(), delimiter=mark)
    assert not [cell for row in cells for cell in row if cell.startswith("=")]


def test_a_stopped_run_leaves_no_file(cli, monkeypatch):
    def first_only(engine, *arguments):
        monkeypatch.setattr(prunery.Engine, "rank_fitted", stop)
        return rank_fitted(engine, *arguments)

    def stop(*_):
        raise KeyboardInterrupt

    rank_fitted = prunery.Engine.rank_fitted
    monkeypatch.setattr(prunery.Engine, "rank_fitted", first_only)
    monkeypatch.setattr(predict, "_PHOTOS_AT_ONCE", 1)
    photo("a.png")
    assert len(cli("predict m a.png a.png --threads 1 --csv a.csv --jsonl -", 130).out) > 0
    assert sorted(os.listdir()) == ["a.png", "m"]


def test_odd_names_stay_text(cli):
    names = ["=1+1.png", '[red]a,"b".png', "two\nlines\x1b[2J.png", "猫\u202f.png"]
    for name in names:
        photo(name)
    assert images_in(cli("predict m . --json --csv a.csv")) == names
    assert [row["image"] for row in rows_of("a.csv")] == ["'=1+1.png", *names[1:]]
    printed = cli("predict m .").out
    assert names[1] in printed and "\x1b" not in printed and printed.count("\n") == 6


def test_a_name_that_is_not_utf_8(cli):
    try:
        photo(name := os.fsdecode(b"caf\xe9.png"))
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode")
    assert images_in(cli("predict m . --json --csv a.csv")) == [name]
    assert rows_of("a.csv")[0]["image"] == r"caf\udce9.png"
    assert r"caf\udce9.png" in cli("predict m .").out


def test_a_model_that_takes_no_pictures_is_blamed_once(cli):
    write_model(replace(read_model("m"), preprocess=None), "m")
    photo("a.png")
    assert cli("predict m a.png a.png", 2).err.count("Error") == 1


def test_what_a_spreadsheet_would_change_is_marked_as_text():
    changed = "=A1 +1 -x @a 7 007 1-2 1/2 1e5 3.10 50% $5 (5) 12:30 9am SEPT2 Mar-1 TRUE #N/A 'a"
    for name in [*changed.split(), " =A1", "\t=A1"]:
        assert as_text(name) == f"'{name}"
    for name in "daisy may a-b 7up n01440764 001.jpg 2024/1-2.png 猫2 it's".split():
        assert as_text(name) == name
