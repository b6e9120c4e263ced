"""A run that misses its budget or breaks its model fails, and leaves no model to pick up."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import prunery
from prunery.commands.run import finish
from prunery.compress import build
from prunery.compress.search import descent, measurements, steering
from prunery.train.step import TrainingStep
from prunery_runtime.errors import RunFailedError
from tests.helpers import TINY, blobs, follow_next_step, result_of
from tests.nets import tiny

pytestmark = pytest.mark.filterwarnings("ignore::prunery.PruneryWarning")


@pytest.fixture
def command(dense_weights):
    """With enough held-out images to show a collapse."""
    np.savez("d.npz", **blobs(test=120))
    return f"prune {TINY} --dataset d.npz --weights {dense_weights} --out o"


def assert_failed(printed, words):
    result = result_of("o")
    assert words in result["failure"]
    assert f"Error: The run failed: {result['failure']}" in printed.err
    assert result["verdict"]["headline"].startswith("Do not ship: ")
    assert "Model:" not in printed.out
    assert not Path("o/model.prunery").exists()
    assert Path("o/weights.safetensors").exists()
    assert "The run failed" in Path("o/report.html").read_text()


def refuse(*_, **__):
    raise prunery.PruneryError("It is far off.")


@pytest.mark.parametrize("flags", ["--for size", "--recipe filters --round-to 1"])
def test_when_nothing_fits_the_nearest_budget_is_named_and_can_be_met(
    cli, command, monkeypatch, wrecking, flags
):
    monkeypatch.setattr(descent, "_TRIMS", ())
    printed = cli(f"{command} {flags} --max-drop 1 --epochs 1", 1)
    assert_failed(printed, "no pruned model fits the budget")
    result = result_of("o")
    tried = result["goal"]["points"] if "goal" in result else result["search"]["trials"]
    nearest = min(each["drop"] for each in tried if "fault" not in each)
    assert f"reached is --max-drop {np.ceil(10 * nearest) / 10:g}. stages/" in printed.out
    page = Path("o/report.html").read_text()
    assert not any(words in page for words in ("Time, engine", "In the engine it", "he star "))
    assert "Model:" in follow_next_step(cli, printed.out).out


def test_a_failed_run_fails_again_and_every_command_says_why(cli, command, monkeypatch, wrecking):
    assert_failed(cli(f"{command} --epochs 1", 1), "no better than chance")
    monkeypatch.delattr(TrainingStep, "__call__")
    assert_failed(cli(f"{command} --epochs 1", 1), "no better than chance")
    assert json.loads(cli(f"{command} --epochs 1 --json", 1).out)["failure"]
    assert cli("report o").err == ""
    for model in ("o", "o/model.prunery"):
        for words in ("export --out m.onnx", "predict a.png", "eval --dataset d.npz", "bench"):
            name, *rest = words.split()
            assert "its run failed: the model is no better" in cli([name, model, *rest], 2).err
    for opening in (prunery.Engine, prunery.load):
        with pytest.raises(prunery.PruneryError, match="its run failed"):
            opening("o")


def test_the_next_step_after_a_collapse_gives_a_model(cli, command, wrecking):
    printed = cli(f"{command} --epochs 1", 1)
    wrecking()
    assert "--max-drop 1" in printed.out
    assert "Model:" in follow_next_step(cli, printed.out).out


def test_a_sparsity_asked_for_by_number_delivers_with_its_cost(cli, command, wrecking):
    printed = cli(f"{command} --epochs 1 --sparsity 0.9").out
    assert "Do not ship: the model is no better than chance." in printed
    assert Path("o/model.prunery").exists()


@pytest.mark.parametrize("words", ["train --lr 1e-9", "prune --sparsity 0.5 --dense-lr 1e-9"])
def test_a_model_that_never_learned_fails_and_its_next_step_learns(cli, command, words):
    frozen = "--lr 1e-9" * words.startswith("prune")
    printed = cli(f"{words} {frozen} {TINY} --dataset d.npz --epochs 2 --out o", 1)
    assert_failed(printed, "no better than chance")
    assert "--dense-lr" not in printed.out
    assert "no better than chance" not in follow_next_step(cli, printed.out).out


def test_a_handful_of_images_cannot_show_a_collapse(cli, npz):
    cli(f"train {TINY} --dataset {npz} --epochs 1 --lr 1e-9 --out o")
    assert result_of("o")["at_chance"]


def test_python_raises():
    np.savez("d.npz", **blobs(test=120))
    with pytest.raises(RunFailedError, match="no better than chance"):
        prunery.prune(tiny(), "d.npz", epochs=1, lr=1e-9, seed=1, tensorboard=False, out="o")
    step = result_of("o")["next_step"]
    assert step["command"] is None
    assert "Call prunery.prune again with dense_epochs=1," in step["text"]
    assert not Path("o/model.prunery").exists()


@pytest.mark.parametrize("flags", ["--sparsity 0.5 --quantize int16", "--for size"])
def test_a_model_that_int16_breaks_fails_and_float32_delivers(cli, command, monkeypatch, flags):
    monkeypatch.setattr(build, "quantize", refuse)
    printed = cli(f"{command} {flags} --epochs 1", 1)
    assert_failed(printed, "It is far off.")
    assert not list(Path("o/stages").glob("*.prunery"))
    assert "Model:" in follow_next_step(cli, printed.out).out


def test_a_search_judges_the_quantised_file(cli, command, monkeypatch):
    def spoil(*arguments, **options):
        built = build.build_for_run(*arguments, **options)
        built.int16.model.graph.nodes[-1].tensors["bias"][0] = 1e3
        return built

    monkeypatch.setattr(measurements, "build_for_run", spoil)
    printed = cli(f"{command} --recipe filters --max-drop 5 --quantize int16 --epochs 1", 1)
    assert_failed(printed, "no pruned model fits")


@pytest.mark.parametrize("flags", ["--max-drop 1", "--max-class-drop 5"])
def test_the_delivered_file_has_the_last_word(cli, command, monkeypatch, flags):
    def spoil(*arguments, **options):
        built = build.build_for_run(*arguments, **options)
        built.model.graph.nodes[-1].tensors["bias"][0] = -1e3
        return built

    monkeypatch.setattr(finish, "build_for_run", spoil)
    printed = cli(f"{command} --for size {flags} --epochs 1", 1)
    assert_failed(printed, "lost more than the budget allows")


def test_a_missed_time_fails_and_the_nearest_can_be_met(cli, command, monkeypatch, weighing_clock):
    monkeypatch.setattr(steering, "_MOST_CUTS", 0)
    with monkeypatch.context() as patch:
        patch.setitem(steering._AIM, "speed", 1.2)
        printed = cli(f"{command} --max-ms 400 --epochs 1", 1)
    assert_failed(printed, "over --max-ms 400 ms. The nearest that it came is 4")
    assert "within --max-ms" in follow_next_step(cli, printed.out).out


def test_a_missed_size_fails(cli, command, monkeypatch):
    monkeypatch.setattr(steering, "_MOST_CUTS", 0)
    monkeypatch.setitem(steering._AIM, "size", 1.3)
    printed = cli(f"{command} --max-size 1400 --epochs 1", 1)
    assert_failed(printed, f"came is {result_of('o')['file_bytes']:,} bytes")


@pytest.mark.parametrize("step", ["build_for_run", "measure", "write_run_page"])
def test_a_run_stopped_as_it_finishes_has_no_model_yet(cli, pruned_run, monkeypatch, step):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    shutil.copytree(pruned_run, "o", ignore=shutil.ignore_patterns("result.json"))
    record = json.loads(Path("o/run.json").read_text())
    record["settings"]["quantize"] = "int16"
    Path("o/run.json").write_text(json.dumps(record))
    monkeypatch.setattr(finish, step, interrupt)
    cli("prune --config o/config.yaml --quantize int16 --out o", 130)
    assert not Path("o/model.prunery").exists()
    assert "give the same command again" in cli("export o --out m.onnx", 2).err


def test_a_sweep_records_an_experiment_at_chance_and_fails_on_a_collapse(cli, command, wrecking):
    base = {"arch": "tests.nets:tiny", "dataset": "d.npz", "batch_size": 16, "tensorboard": False}
    base |= {"epochs": 1, "dense_epochs": 4}
    variants = [{"sparsity": 0.8}, {"sparsity": None}, {"dense_lr": 1e-9}]
    Path("grid.yaml").write_text(
        yaml.safe_dump({"base": base, "axes": {"variant": variants}, "seeds": [1]})
    )
    for _ in range(2):
        found = json.loads(cli("sweep grid.yaml --out o --json", 1).out)
        assert len(found["failed"]) == 3
        assert len(found["cells"]) == 2
        assert [row["Reason"] for row in found["refused"]] == ["failed: its dense run failed"]
    (model,) = Path("o/runs").glob("*/model.prunery")
    assert result_of(model.parent)["collapsed"]


def test_a_sure_collapse_fails_on_few_images_too(cli, command, wrecking):
    np.savez("d.npz", **blobs(test=30))
    assert_failed(cli(f"{command} --epochs 1", 1), "no better than chance")
