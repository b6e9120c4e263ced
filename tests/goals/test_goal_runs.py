"""Runs with --for, --max-size and --max-ms, from the command line and from Python."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery.cli.main import main
from prunery.data.dataset import three_splits
from prunery.data.split import Source, Split
from prunery.errors import PruneryWarning
from prunery.jobs.goals import meter
from prunery.recipes.registry import settings_for
from prunery.reports.descent_plot import descent_rows
from prunery.reports.verdict import verdict
from prunery.runs.folder import RunFolder
from prunery.runs.losses import lost_files
from prunery.training.step import TrainingStep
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
    assert best["judged_drop"] <= 1 and best["name"] == result["stage"]
    kept = descent / "stages" / f"{best['name']}.prunery"
    assert kept.read_bytes() == (descent / "model.prunery").read_bytes()
    assert best["val_accuracy"] == result["val_accuracy"]
    assert len(metrics_of(descent)) <= 2 * 2
    assert "sure to be within --max-drop 1" in " ".join(result["verdict"]["reasons"])
    assert "The way down" in (descent / "report.html").read_text()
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
    assert not settings_for("prune", {"max_drop": 1}).val_wanted
    assert not settings_for("prune", {"goal": "speed", "weights": "run"}).val_wanted


def test_a_stopped_descent_resumes_to_the_same_bits_on_another_processor(
    cli, command, descent, monkeypatch
):
    command += " --for speed --epochs 2 --out o"
    with monkeypatch.context() as patch:
        stop_at_step(patch, 15)
        cli(command, 130)
    monkeypatch.delattr(meter, "time_costs")
    cli(command)
    assert Path("o/model.prunery").read_bytes() == (descent / "model.prunery").read_bytes()


def test_a_lost_model_is_built_again_as_it_was(cli, command, descent):
    shutil.copytree(descent, "o")
    Path("o/model.prunery").unlink()
    cli(f"{command} --for speed --epochs 2 --out o")
    assert Path("o/model.prunery").read_bytes() == (descent / "model.prunery").read_bytes()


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


def test_max_ms_follows_the_clock_and_not_the_formula(cli, command, monkeypatch):
    """This clock charges a millisecond for each weight."""

    def to_engine(model):
        engine = original(model)
        convs = [node for node in model.graph.nodes if node.op == "conv"]
        engine.ms = sum(np.count_nonzero(np.asarray(node.tensors["weight"])) for node in convs)
        return engine

    original = meter.to_engine
    monkeypatch.setattr(meter, "to_engine", to_engine)
    monkeypatch.setattr(meter, "busy_ms", lambda engine, _: float(engine.ms))
    cli(f"{command} --max-ms 300 --max-size 1MB --epochs 2 --out o")
    assert 240 < result_of("o")["goal"]["points"][-1]["latency_ms"] <= 300


def test_a_limit_out_of_reach_is_refused_before_training_and_frees_the_folder(cli, command):
    assert "--max-size 200 bytes" in cli(f"{command} --max-size 200 --out o", 2).err
    assert not Path("o/metrics.jsonl").exists()
    assert "nothing was pruned" in cli(f"{command} --max-size 1MB --out o").out


def test_when_nothing_fits_the_closest_is_named_and_no_result_is_shown(cli, command):
    printed = cli(f"{command} --for size --epochs 1 --lr 3 --decay 0.3 --out o").out
    assert "The closest is stages/leg-" in printed and "--epochs" in printed
    assert "Model:" not in printed and result_of("o")["verdict"]["level"] == "bad"
    page = Path("o/report.html").read_text()
    assert not any(words in page for words in ("Time, engine", "In the engine it", "The star"))


def altered(run, goal=(), point=(), **changes):
    result = RunFolder(run).read_result()
    points = [each | dict(point) for each in result.goal["points"]]
    return replace(result, goal=result.goal | {"points": points} | dict(goal), **changes)


@pytest.mark.parametrize(
    ("share", "level", "words"), [(1, "bad", "no faster and no smaller"), (2, "caution", "slower")]
)
def test_a_slower_model_is_not_called_good(descent, share, level, words):
    slow = {"latency_ms": {"engine": 2.0, "dense_onnxruntime": 1.0}, "speedup_intervals": None}
    said = verdict(altered(descent, file_bytes=1000, dense_bytes=1000 * share, **slow))
    assert said["level"] == level and words in said["headline"]


def test_a_loss_that_is_put_down_to_noise_is_not_shown_as_within_the_budget(descent):
    for drop, word in (0.9, "yes"), (2.5, "maybe"):
        goal = altered(descent, point={"drop": drop, "fits": True}).goal
        assert {row[-1] for row in descent_rows(goal)} == {word}


def test_a_limit_just_missed_is_told_even_under_a_worse_headline(descent):
    said = verdict(altered(descent, {"max_size": 1300}, file_bytes=1313, at_chance=True))
    assert "1,313 bytes, 1.0% over --max-size 1,300 bytes" in " ".join(said["reasons"])


def test_the_closest_model_is_closest_to_the_budget_that_was_given(descent):
    result = altered(descent, {"stages": [], "max_drop": None, "max_class_drop": 1.0})
    for point in result.goal["points"]:
        point.update(drop=0.0, judged_drop=0.0, class_drop=30.0)
    result.goal["points"][1].update(drop=0.5, class_drop=2.0)
    assert "stages/leg-2.prunery" in " ".join(verdict(result)["reasons"])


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
    options = {"goal": "size", "epochs": 1, "mean": 0.5, "std": 1, "tensorboard": False}
    with pytest.warns(PruneryWarning, match="trained on the validation images"):
        seen = prunery.prune(model, "noise.npz", **options)
    assert "--val-from-test" in json.dumps(seen.verdict)
    unseen = prunery.prune(model, "noise.npz", val_from_test=True, **options)
    assert not hasattr(unseen, "val_was_seen")
    assert (unseen.goal["val_images"], unseen.test_images, unseen.train_images) == (60, 60, 300)
