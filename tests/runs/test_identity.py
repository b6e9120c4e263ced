"""A command keeps finding its run, whatever settings and defaults come later."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from prunery.papers.sweeps.grid import expand
from prunery.papers.sweeps.plan import plan_runs
from prunery.runs.identity import readings, run_name
from prunery.runs.settings.first_release import UNUSED
from prunery.runs.settings.schema import setting
from prunery.train.recipes.registry import RECIPES, settings_for
from prunery.train.recipes.straight_through import StraightThrough
from prunery.train.step import TrainingStep
from tests.helpers import ROOT, TINY

# As the first release gave them. After changing a default, name the old one in `former_defaults`.
NAMES = [
    ("prune", {}, "straight-through-0.9-c758cfa4"),
    ("prune", {"recipe": "filters", "batch_size": 64}, "filters-0.5-1cc645a4"),
    ("prune", {"recipe": "iterative", "max_drop": 1, "head": "absent"}, "iterative-d48d4b1c"),
    ("prune", {"recipe": "ce-only", "epochs": 30, "weights": "w.pt"}, "ce-only-0.9-345e5254"),
    ("prune", {"recipe": "bacp", "pretrained": True}, "bacp-0.9-441c5632"),
    ("train", {}, "5c84a466"),
    ("train", {"prune": "soft_filter", "regularize": "cutout"}, "soft_filter-d8457fcd"),
]
GRIDS = {"smoke": "ba01ffb5", "bacp-main": "05168e97", "bacp-head": "4b21e9d3"}
GRIDS |= {"bacp-objective": "ffdea306", "soft-filter": "92e42f95"}


@dataclass(frozen=True)
class Later(StraightThrough):
    """The default recipe of a later release, with a new setting and another rate."""

    novelty: int = setting(3, "a new setting")

    def defaults(self):
        return super().defaults() | {"lr": 0.003}

    def former_defaults(self):
        return [{"lr": super().defaults()["lr"]}]


@pytest.mark.parametrize(("command", "values", "name"), NAMES)
def test_the_first_releases_names_are_among_a_commands_readings(command, values, name):
    assert f"resnet20-cifar10-{name}" in map(run_name, readings(settings_for(command, values)))


@pytest.mark.parametrize("grid", GRIDS)
def test_the_first_releases_cells_keep_their_keys(grid):
    runs = plan_runs(expand(ROOT / "configs" / f"{grid}.yaml", {}), Path("o"))
    assert hashlib.sha256(" ".join(r.key for r in runs).encode()).hexdigest()[:8] == GRIDS[grid]


def test_a_new_setting_counts_only_away_from_its_default():
    given = {"lr": 0.1}
    names = [run_name(Later.resolve(given | more)) for more in ({}, {"novelty": 3}, {"novelty": 4})]
    assert run_name(StraightThrough.resolve(given)) == names[0] == names[1] != names[2]


def as_the_first_release_wrote(folder):
    record = json.loads((folder / "run.json").read_text())
    kept = {key: record[key] for key in ("format_version", "command", "seed", "digests")}
    (folder / "run.json").write_text(json.dumps(kept))
    (folder / "config.yaml").write_text(yaml.safe_dump(UNUSED | record["settings"]))


def test_recorded_settings_win_over_a_changed_default(cli, npz, monkeypatch):
    command = f"prune {TINY} --dataset {npz} --epochs 1 --json"
    base = {"arch": "tests.nets:tiny", "dataset": str(npz), "batch_size": 16, "epochs": 1}
    Path("grid.yaml").write_text(yaml.safe_dump({"base": base | {"dense_epochs": 0}}))
    cli("sweep grid.yaml --out grid")
    first = json.loads(cli(command).out)
    shutil.copytree(first["out"], "mine")
    monkeypatch.setitem(RECIPES, Later.name, Later)
    monkeypatch.delattr(TrainingStep, "__call__")
    for folder in (Path(first["out"]), Path("mine"), *Path("grid/runs").iterdir()):
        assert json.loads(cli(command).out) == first
        assert "finished already" in cli(f"{command} --out mine").err
        assert "--lr was 0.00177, now 0.003" in cli(f"{command} --out mine --lr 0.003", 2).err
        as_the_first_release_wrote(folder)
    assert "0 finished, 0 failed, 1 skipped" in cli("sweep grid.yaml --out grid").out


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
