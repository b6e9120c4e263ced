"""A command keeps finding its run, whatever settings and defaults come later."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from torch import nn

import prunery
from prunery.runs.record import run_name
from prunery.train import memory
from prunery.train.recipes.registry import settings_for
from prunery.train.recipes.straight_through import StraightThrough
from prunery.train.step import TrainingStep
from tests.helpers import ROOT, TINY, metrics_of

OLD_RUN = ROOT / "tests" / "fixtures" / "format-1" / "run"


def test_recorded_settings_win_over_changed_defaults(cli, npz, monkeypatch):
    command = f"prune {TINY} --dataset {npz} --epochs 2 --sparsity 0.5 --json"
    base = {"arch": "tests.nets:tiny", "dataset": str(npz), "batch_size": 16, "epochs": 2}
    Path("grid.yaml").write_text(
        yaml.safe_dump({"base": base | {"dense_lr": 0.1, "sparsity": 0.5}})
    )
    cli("sweep grid.yaml --out grid")
    first = json.loads(cli(command).out)
    shutil.copytree(first["out"], "mine")
    today, later = StraightThrough.defaults, {"lr": 0.003, "decay": 0.01, "dense_epochs": 5}
    monkeypatch.setattr(StraightThrough, "defaults", lambda self: today(self) | later)
    monkeypatch.delattr(TrainingStep, "__call__")
    assert json.loads(cli(command).out) == first
    assert "finished already" in cli(f"{command} --out mine").err
    assert "finished already" in cli(f"{command} --out mine --ramp geometric").err
    assert "--lr was 0.000625, now 0.003" in cli(f"{command} --out mine --lr 0.003", 2).err
    again = json.loads(cli("sweep grid.yaml --out grid --json").out)
    assert (len(again["skipped"]), again["finished"], again["refused"]) == (2, [], [])


@pytest.mark.parametrize("flags", [f"--config {OLD_RUN}/config.yaml", f"{TINY} --sparsity 0.8"])
def test_the_first_releases_run_goes_on_when_it_is_named(cli, npz, flags):
    shutil.copytree(OLD_RUN, "old")
    for name in ("result.json", "stages/pruned.safetensors"):
        Path("old", name).unlink()
    command = f"prune {flags} --dataset {npz} --out old"
    assert "--sparsity was 0.8, now 0.5" in cli(f"{command} --sparsity 0.5", 2).err
    printed = cli(command).err
    assert "prune 2/2" in printed and "dense 1/2" not in printed and "Warning" not in printed
    assert [e["lr"] for e in metrics_of("old")] == [e["lr"] for e in metrics_of(OLD_RUN)]


def test_the_batch_that_must_fit_in_memory_is_the_one_that_the_run_takes(npz, monkeypatch):
    """A net without BatchNorm is pruned in batches of 32, and with SGD in batches of 128."""
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Flatten(), nn.Linear(2048, 3))
    # An image takes 9 KB, or 17 with the channels last.
    monkeypatch.setattr(memory, "memory_limit", lambda: 800_000)
    options = {"sparsity": 0.5, "epochs": 1, "dense_epochs": 1, "seed": 1, "precision": "float32"}
    with pytest.raises(prunery.PruneryError, match="A batch of 128 images"):
        prunery.prune(model, npz, optimizer="sgd", **options)
    assert prunery.prune(model, npz, **options).path.exists()


def test_a_flag_that_is_left_out_is_no_changed_default(cli, npz, pruned_run):
    command = f"prune {TINY} --dataset {npz} --epochs 4 --out {pruned_run}"
    assert "--sparsity was 0.8, now 0.9" in cli(command, 2).err
    assert "--recipe was straight-through, now filters" in cli(f"{command} --recipe filters", 2).err


@pytest.mark.parametrize(
    ("command", "given", "change"),
    [
        ("train", {"lr": 0.001}, {"optimizer": "adamw"}),
        ("train", {"lr": 0.001, "pretrained": True, "epochs": 3}, {"optimizer": "sgd"}),
        ("prune", {"dense_lr": 0.001, "batch_size": 32}, {"dense_optimizer": "adamw"}),
        ("prune", {"sparsity": 0.6, "optimizer": "adamw"}, {"goal": "speed"}),
    ],
)
def test_runs_that_differ_in_one_setting_have_two_names(command, given, change):
    assert run_name(settings_for(command, given)) != run_name(settings_for(command, given | change))


def test_a_name_holds_only_what_was_given():
    asked = {"arch": "timm:resnet18", "dataset": "my/photos", "goal": "speed"}
    assert run_name(settings_for("prune", asked)).startswith("timm-resnet18-photos-prune-speed-")
    assert run_name(settings_for("train", {})).startswith("train-")
    on_cpu = settings_for("prune", asked | {"device": "cpu"})
    assert run_name(on_cpu) == run_name(settings_for("prune", asked))
