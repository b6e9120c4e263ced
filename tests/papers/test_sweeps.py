import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from prunery.papers.studies import study_page
from prunery.papers.sweeps.grid import expand
from prunery.papers.sweeps.plan import plan_runs
from prunery.train.step import TrainingStep
from tests.helpers import ROOT, TINY, metrics_of, result_of, words_in_plots

RUNS = {
    "smoke": 6,
    "soft-filter": 30,
    "bacp-main": 540,
    "bacp-cifar100": 108,
    "bacp-objective": 270,
}
RUNS |= {"bacp-head": 12, "bacp-snapshots": 8, "bacp-vgg-rate": 18}
RUNS |= {"bacp-from-checkpoint": 8, "soft-filter-from-checkpoint": 4}


def write_grid(npz, **sections):
    base = {
        "arch": "tests.nets:tiny",
        "dataset": str(npz),
        "batch_size": 16,
        "epochs": 3,
        "dense_lr": 0.1,
    }
    base |= {"sparsity": 0.5, "pretrained_loss_weight": 0, "tensorboard": False}
    grid = {"base": base, "axes": {"recipe": ["iterative", "bacp"]}, "seeds": [1, 2]} | sections
    Path("grid.yaml").write_text(yaml.safe_dump(grid))


@functools.cache
def planned(name):
    return plan_runs(expand(ROOT / "configs" / f"{name}.yaml", {}))


def test_every_config_expands_to_its_study():
    assert {path.stem for path in (ROOT / "configs").glob("*.yaml")} == set(RUNS)
    assert {name: sum(not run.is_dense for run in planned(name)) for name in RUNS} == RUNS
    main, control = (
        {run.key for run in planned(name) if run.is_dense}
        for name in ("bacp-main", "bacp-objective")
    )
    assert main == control
    assert len(main) == 15
    schedules = {(run.request.regularize, run.request.gamma) for run in planned("soft-filter")}
    assert schedules == {(("none",), 0.1), (("mixup",), 0.1), (("cutout",), 0.2)}


@pytest.mark.parametrize(
    ("overrides", "shared"),
    [
        ({"sparsity": "0.7", "lr": "0.3", "recipe": "ce-only"}, True),
        ({"epochs": "1"}, False),
        ({"batch_size": "8"}, False),
        ({"regularize": "cutout"}, False),
        ({"recipe": "straight-through"}, False),
    ],
)
def test_two_grids_share_a_dense_run_only_if_they_would_train_it_alike(npz, overrides, shared):
    write_grid(npz)
    first, second = (plan_runs(expand(Path("grid.yaml"), each))[0] for each in ({}, overrides))
    assert (first.key == second.key) == (first.planned == second.planned) == shared


def test_a_cell_whose_epochs_follow_its_data_is_admitted(cli, npz, dense_weights):
    base = {"arch": "tests.nets:tiny", "dataset": str(npz), "weights": str(dense_weights)}
    write_grid(npz, command="train", base=base | {"batch_size": 128}, axes={}, seeds=[1])
    printed = json.loads(cli("sweep grid.yaml --out o --json").out)
    assert result_of(Path("o", *printed["finished"]))["epochs"] == {"train": 15}
    assert (len(printed["cells"]), printed["refused"]) == (1, [])


def test_overrides_replace_axes_and_a_dry_run_writes_nothing(cli, npz):
    write_grid(npz, exceptions=[{"when": {"recipe": "bacp", "seed": 2}, "skip": True}])
    plan = json.loads(
        cli("sweep grid.yaml --out o --dry-run --json --set seeds=2,3 --epochs 7 --no-augment").out
    )
    assert (plan["runs"], plan["dense_runs"]) == (3, 2)
    assert {
        (r["settings"]["epochs"], r["settings"]["augment"]) for r in plan["plan"] if r["dense"]
    } == {(7, False)}
    assert "without --ray" in cli("sweep grid.yaml --out o --dry-run --runs-per-gpu 2").err
    assert not Path("o").exists()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"axis": {}}, "Did you mean axes"),
        ({"axes": {"sparsty": [0.5]}}, "Did you mean sparsity"),
        ({"axes": {"sparsity": [0.5, 95]}}, "0.95"),
        ({"axes": {"sparsity": 0.5}}, "must be a list"),
        ({"axes": {"arch": ["resnet20", "resnet21"]}}, "no model"),
        ({"axes": {"dataset": ["gone.npz"]}}, "no dataset"),
        ({"axes": {name: list(range(1, 201)) for name in ("epochs", "lr")}}, "20,000"),
        ({"exceptions": [{"when": {"recipe": "filters"}, "set": {"lr": 1}}]}, "matches no cell"),
        ({"seeds": [0]}, "start at 1"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_runs(cli, npz, sections, message):
    write_grid(npz, **sections)
    assert message in cli("sweep grid.yaml --out o", 2).err
    assert not Path("o").exists()


def test_a_sweep_shares_skips_survives_a_failure_and_admits(cli, npz, monkeypatch):
    write_grid(
        npz, exceptions=[{"when": {"recipe": "iterative", "seed": 1}, "set": {"decay": 1e30}}]
    )
    first = json.loads(cli("sweep grid.yaml --out o --json", 1).out)
    assert [len(first[state]) for state in ("finished", "failed", "skipped")] == [5, 1, 0]
    assert "diverged" in first["refused"][0]["Reason"]
    runs = [Path("o", key) for key in first["finished"] if key.startswith("runs/")]
    assert len({result_of(run)["dense_start"]["digest"] for run in runs}) == 2

    write_grid(npz)
    second = json.loads(cli("sweep grid.yaml --out o --json").out)
    assert [len(second[state]) for state in ("finished", "skipped")] == [1, 5]
    assert {row["Arm"]: row["Seeds"] for row in second["cells"]} == {"iterative": 2, "bacp": 2}
    accuracies, margins = words_in_plots("o")
    assert accuracies >= {"iterative", "bacp", "0.5"}
    assert "bacp" in margins
    monkeypatch.setattr(study_page, "data_uri", lambda _: "data:,")
    monkeypatch.delattr(TrainingStep, "__call__")
    assert "0 finished, 0 failed, 6 skipped" in cli("sweep grid.yaml --out o").out
    assert all(
        Path("o", name).stat().st_size
        for name in ("report.html", "report.md", "report.tex", "cells.csv")
    )

    honest = result_of(runs[0])
    for change, reason in [
        ({"epochs": {"prune": 1}}, "epochs"),
        ({"nonzero_weights": 409}, "surviving weights"),
        ({"criterion": "wanda"}, "criterion"),
        ({"seed": 9}, "seed"),
        ({"dense_start": {"verified": True, "digest": "other"}}, "dense checkpoint"),
        ({"dense_start": honest["dense_start"] | {"verified": False}}, "not verified"),
    ]:
        (runs[0] / "result.json").write_text(json.dumps(honest | change))
        refused = {
            row["Run"]: row["Reason"] for row in json.loads(cli("report o --json").out)["refused"]
        }
        assert reason in refused[str(runs[0])]


def test_on_two_ray_nodes_one_of_which_dies(npz):
    isolated = ["unshare", "--map-root-user", "--net"]
    if sys.platform != "linux" or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("needs a network namespace, to keep Ray on loopback")
    axes = {"arch": ["tests.papers.two_nodes:gated"], "recipe": ["iterative"], "dense_epochs": [4]}
    write_grid(npz, axes=axes)
    command = [
        *isolated,
        sys.executable,
        "-m",
        "tests.papers.two_nodes",
        "sweep",
        "grid.yaml",
        "--out",
        "o",
        "--json",
    ]
    tally = json.loads(subprocess.check_output(command, timeout=600))
    assert Path("killed").exists()
    assert (len(tally["finished"]), tally["failed"], tally["refused"]) == (4, [], [])
    assert [row["Seeds"] for row in tally["cells"]] == [2]
    for key in tally["finished"]:
        epochs = [(epoch["phase"], epoch["epoch"]) for epoch in metrics_of(Path("o", key))]
        assert len(set(epochs)) == len(epochs) == (4 if key.startswith("dense/") else 3)


def test_the_same_dense_weights_give_the_same_bits_in_a_cell_and_alone(cli, npz):
    # This rate leaves filters long enough to be rescaled.
    cli(f"prune {TINY} --dataset {npz} --epochs 2 --dense-lr 3 --out alone")
    base = {"arch": "tests.nets:tiny", "dataset": str(npz), "batch_size": 16, "epochs": 2}
    write_grid(npz, base=base | {"weights": "alone/stages/dense.safetensors"}, axes={}, seeds=[1])
    (key,) = json.loads(cli("sweep grid.yaml --out o --json").out)["finished"]
    assert result_of(f"o/{key}")["weights_digest"] == result_of("alone")["weights_digest"]
    Path("o", key, "model.prunery").unlink()
    assert "prune 1/2" not in cli("sweep grid.yaml --out o").err
    assert Path("o", key, "model.prunery").exists()
