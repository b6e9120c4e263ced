"""Runs with --for, --max-size and --max-ms, from the command line and from Python."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery.cli.main import main
from prunery.compress.measure import measure
from prunery.compress.search import measurements
from prunery.data.held_out import three_splits
from prunery.data.selection import Source
from prunery.data.split import Split
from prunery.runs.folder import RunFolder
from prunery.runs.lost_files import lost_files
from prunery.train.recipes.registry import settings_for
from prunery.train.step import TrainingStep
from prunery_runtime.errors import PruneryWarning
from tests.helpers import TINY, blobs, metrics_of, result_of


@pytest.fixture(scope="module")
def command(npz, dense_weights):
    return f"prune {TINY} --dataset {npz} --weights {dense_weights}"


@pytest.fixture(scope="module")
def descent(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("descent")
    assert main(f"{command} --for speed --epochs 2 --out {out}".split()) == 0
    return out


def stop_at_step(monkeypatch, last):
    step, taken = TrainingStep.__call__, iter(range(last))

    def counted(*arguments):
        if next(taken, None) is None:
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setattr(TrainingStep, "__call__", counted)


def test_a_goal_alone_delivers_the_cheapest_int16_model_within_a_point(descent):
    result = result_of(descent)
    goal = result["goal"]
    assert (goal["max_drop"], result["quantization"]["number"]) == (1, "int16")
    best = min((p for p in goal["points"] if p["fits"]), key=lambda p: (p["cost_kept"], p["drop"]))
    assert best["name"] == result["stage"]
    assert result["dense_val_accuracy"] - result["val_accuracy"] == pytest.approx(best["drop"])
    kept = descent / "stages" / f"{best['name']}.prunery"
    assert kept.read_bytes() == (descent / "model.prunery").read_bytes()
    assert best["val_accuracy"] == result["val_accuracy"]
    assert len(metrics_of(descent)) <= 2 * 2
    said = " ".join(result["verdict"]["reasons"])
    assert f"On {goal['val_images']} validation images it lost nothing, within --max-drop 1" in said
    assert re.search(r"too few to be sure: .* About [\d,]+ would tell", said)
    page = (descent / "report.html").read_text()
    assert "The candidates" in page and "step-2 (stages/leg-2.prunery)" in page
    assert "leg-" not in page.replace("stages/leg-", "")
    assert len(goal["stages"]) > 1
    assert not lost_files(RunFolder(descent), RunFolder(descent).read_result())


@pytest.mark.parametrize(("images", "held_out"), [(2000, 400), (8000, 1000), (20_000, 2000)])
def test_a_descent_holds_out_more_of_a_small_dataset_and_the_usual_tenth_among_them(
    images, held_out
):
    split = Split(torch.zeros(images, 1, 1, 1), torch.arange(images), torch.arange(images))
    source = Source(split, None, split, (), (1, 1, 1))
    wanted = settings_for("prune", {"goal": "speed"}).val_wanted
    train, val, _ = (set(each.labels.tolist()) for each in three_splits(source, wanted))
    assert len(val) == held_out == images - len(train)
    assert val >= set(three_splits(source)[1].labels.tolist())
    assert not settings_for("prune", {"goal": "speed", "weights": "run"}).val_wanted


def test_a_stopped_descent_resumes_to_the_same_bits_on_another_processor(
    cli, command, descent, monkeypatch
):
    command += " --for speed --epochs 2 --out o"
    with monkeypatch.context() as patch:
        stop_at_step(patch, 15)
        progress = cli(command, 130).err
    assert "step-1 1/1" in progress and "step-1: " in progress and "leg-" not in progress
    monkeypatch.delattr(measurements, "time_costs")
    cli(command)
    assert Path("o/model.prunery").read_bytes() == (descent / "model.prunery").read_bytes()


def test_a_lost_model_comes_back_as_it_was(cli, command, descent, monkeypatch):
    shutil.copytree(descent, "o", ignore=shutil.ignore_patterns("*.prunery"))
    monkeypatch.delattr("prunery.train.step.TrainingStep.__call__")
    cli(f"{command} --for speed --epochs 2 --out o")
    assert Path("o/model.prunery").read_bytes() == (descent / "model.prunery").read_bytes()


def test_an_earlier_run_that_was_let_over_its_budget_now_fails_and_loses_nothing(
    cli, command, descent
):
    shutil.copytree(descent, "o")
    result = result_of("o")
    del result["val_by_class"], result["next_step"]
    result["val_accuracy"] = result["dense_val_accuracy"] - 2.4
    Path("o/result.json").write_text(json.dumps(result))
    said = cli(f"{command} --for speed --epochs 2 --out o", 1).err
    assert "--max-drop 2.4. Do not use o/model.prunery" in said
    assert Path("o/model.prunery").exists()


def test_max_size_is_the_real_file_and_survives_a_stop(cli, command, monkeypatch):
    command += " --max-size 1.3KB --epochs 3"
    cli(f"{command} --out whole")
    assert 0.93 * 1300 < Path("whole/model.prunery").stat().st_size <= 1300
    assert result_of("whole")["goal"]["name"] == "size"
    with monkeypatch.context() as patch:
        stop_at_step(patch, 17)
        cli(f"{command} --out o", 130)
    cli(f"{command} --out o")
    assert Path("o/model.prunery").read_bytes() == Path("whole/model.prunery").read_bytes()


def test_max_ms_is_steered_and_judged_by_one_clock(cli, command, weighing_clock):
    printed = cli(f"{command} --max-ms 300 --max-size 1MB --epochs 2 --out o").out
    result = result_of("o")
    weights = sum(p.count_nonzero() for p in prunery.load("o").parameters() if p.ndim > 1)
    assert 240 < result["latency_ms"]["engine"] == weights <= 300
    assert f"It takes {weights} ms, within --max-ms 300 ms" in printed
    assert result["speedup"] == pytest.approx(result["latency_ms"]["dense_onnxruntime"] / weights)


def test_a_limit_that_the_clock_meets_is_met_however_slow_the_last_timing(
    cli, command, monkeypatch
):
    monkeypatch.setattr(
        measurements, "measure", lambda *given: replace(measure(*given), rounds={"engine": [1e-9]})
    )
    # So short a time leaves next to no weights.
    monkeypatch.setattr("prunery.commands.run.finish._collapsed", lambda *_: False)
    assert "within --max-ms" in cli(f"{command} --max-ms 1e-8 --epochs 1 --out o").out


def test_a_limit_out_of_reach_is_refused_before_training_and_frees_the_folder(cli, command):
    assert "--max-size 200 bytes" in cli(f"{command} --max-size 200 --out o", 2).err
    assert not Path("o/metrics.jsonl").exists()
    assert "nothing was pruned" in cli(f"{command} --max-size 1MB --out o").out


def test_if_no_step_fits_an_untrained_cut_that_does_is_delivered(cli, command, wrecking):
    command += " --for size --epochs 1 --out o"
    printed, result = cli(command).out, result_of("o")
    assert result["stage"].startswith("trim-") and result["sparsity"] > 0
    assert result["val_accuracy"] >= result["dense_val_accuracy"] - 1
    assert "No trained candidate was within the budget" in printed
    built = Path("o/model.prunery").read_bytes()
    for name in ("model.prunery", "weights.safetensors"):
        Path("o", name).unlink()
    cli(command)
    assert Path("o/model.prunery").read_bytes() == built


def test_a_weak_models_loss_is_counted():
    """A few pixels tell a pair of classes, and a faint texture which of the two. Pruning takes
    the texture, which costs many answers and hardly moves a probability."""
    random = np.random.default_rng(0)
    signs = random.choice([-1.0, 1.0], 768)
    coarse, fine = (signs * ((np.arange(768) < 40) == first) for first in (True, False))
    arrays = {}
    for part, count in ("train", 64), ("val", 600), ("test", 60):
        labels = arrays[f"y_{part}"] = random.integers(0, 4, count)
        pair, twin = (2.0 * each[:, None] - 1 for each in divmod(labels, 2))
        pixels = random.normal(128 + 2.7 * pair * coarse + 0.6 * twin * fine, 20)
        arrays[f"x_{part}"] = pixels.round().astype(np.uint8).reshape(-1, 16, 16, 3)
    np.savez("d.npz", **arrays)
    model = nn.Sequential(nn.Conv2d(3, 2, 16, bias=False), nn.Flatten(), nn.Linear(2, 4, False))
    filters = np.stack([0.5 * coarse, 4e-4 * fine * random.uniform(0.9, 1.1, 768)])
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor(filters).view(2, 16, 16, 3).permute(0, 3, 1, 2))
        model[2].weight.copy_(torch.tensor([[-1, -1], [-1, 1], [1, -1], [1, 1]]))
    options = {"mean": 128 / 255, "std": 0.25, "augment": False, "tensorboard": False, "seed": 1}
    # A re-fit would take the texture's whole channel in even the mildest trim.
    options["refit"] = False
    result = prunery.prune(model, "d.npz", goal="size", max_drop=2, epochs=1, **options)
    assert max(point["counted_drop"] for point in result.goal["points"]) > 5
    images = (arrays["x_val"].transpose(0, 3, 1, 2).astype(np.float32) - 128) / 255 / 0.25
    before, after = (
        model(torch.tensor(images)).detach().numpy(),
        prunery.Engine(result.path)(images),
    )
    right = [100 * np.mean(each.argmax(1) == arrays["y_val"]) for each in (before, after)]
    assert right[0] - right[1] <= 2 + 1e-9


def test_a_goal_from_python_with_a_sparsity_keeps_the_count_exact(npz, dense_weights):
    options = {"weights": dense_weights, "epochs": 1, "batch_size": 16, "tensorboard": False}
    result = prunery.prune("tests.nets:tiny", npz, goal="speed", sparsity=0.75, **options)
    assert result.nonzero_weights == result.prunable_weights // 4
    assert result.quantization["number"] == "int16"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-ms 1 --max-drop 1", "Give --max-ms or --max-drop"),
        ("--max-size 1KB --sparsity 0.5", "Give --max-size or --sparsity"),
        ("--max-size big", "such as 100KB"),
        ("--for sped", "Did you mean"),
        ("--for speed --recipe filters", "does not take --for"),
        ("--val x --val-from-test", "not both"),
    ],
)
def test_budgets_that_conflict_are_refused(cli, flags, message):
    assert message in cli(f"prune {flags}", 2).err


def test_validation_images_that_the_model_has_learned_are_noticed_and_can_be_replaced():
    arrays = blobs(300, 120)
    random = np.random.default_rng(1)
    for part in ("train", "test"):
        arrays[f"y_{part}"] = random.integers(0, 3, len(arrays[f"y_{part}"]))
    np.savez("noise.npz", **arrays)
    images = torch.from_numpy(arrays["x_train"]).permute(0, 3, 1, 2) / 255 - 0.5
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), torch.from_numpy(arrays["y_train"])).backward()
        optimizer.step()
    options = {"goal": "size", "seed": 1, "epochs": 1, "mean": 0.5, "std": 1, "tensorboard": False}
    with pytest.warns(PruneryWarning, match="trained on the validation images"):
        seen = prunery.prune(model, "noise.npz", **options)
    assert "--val-from-test" in json.dumps(seen.verdict)
    # On images that it has not learned, this model shows what it is worth.
    with pytest.raises(prunery.PruneryError, match="no better than chance"):
        prunery.prune(model, "noise.npz", val_from_test=True, out="o", **options)
    unseen = RunFolder("o").read_result()
    assert not unseen.val_was_seen
    assert (unseen.goal["val_images"] + unseen.test_images, unseen.train_images) == (120, 300)
    assert abs(unseen.test_images - 60) < 20
