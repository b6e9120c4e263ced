"""Going on from a run, with a folder whose classes have changed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.helpers import TINY, result_of, write_folder

TRAIN = f"train {TINY} --dataset d --epochs 1 --out o"


@pytest.fixture(autouse=True)
def folder(pruned_run):
    write_folder("d")
    shutil.copytree(pruned_run, "run")


def test_a_runs_classes_keep_their_order_though_one_is_gone(cli):
    for part in ("train", "test"):
        shutil.rmtree(f"d/{part}/green")
    cli(f"{TRAIN} --weights run")
    assert result_of("o")["classes"] == ["red", "green", "blue"]


def test_a_new_class_is_learnt_by_the_step_that_the_error_gives(cli):
    Path("d/train/amber").mkdir()
    for file in sorted(Path("d/train/red").iterdir())[:8]:
        file.rename(f"d/train/amber/{file.name}")
    said = cli(f"{TRAIN} --weights run", 2).err
    assert "the model lacks: amber" in said
    cli(f"{TRAIN} {re.search('give (.*) in place of --weights', said)[1]}")
    assert result_of("o")["classes"] == ["red", "green", "blue", "amber"]
    assert result_of("o")["preprocess"] == result_of("run")["preprocess"]
    first, later = (json.loads(Path(run, "split.json").read_text()) for run in ("run", "o"))
    assert {*first["train"]} < {*later["train"]}


@pytest.mark.parametrize("classes", ["blue,green,red", "red,green,blue,amber"])
def test_classes_cannot_reorder_or_add_to_a_runs_outputs(cli, classes):
    assert (
        "outputs are red, green, blue" in cli(f"{TRAIN} --weights run --classes {classes}", 2).err
    )
