"""Whatever befalls a run folder, nothing is lost and nothing is passed off as another thing."""

import json
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import prunery
from prunery.train import memory
from prunery.train.step import TrainingStep
from prunery_runtime.atomic import write_atomically
from tests.helpers import ROOT, TINY, metrics_of, result_of

OLD_RUN = ROOT / "tests" / "fixtures" / "format-1" / "run"


@pytest.fixture
def again(pruned_run, npz):
    """The command that made `o`, which is finished."""
    shutil.copytree(pruned_run, "o")
    return f"prune {TINY} --dataset {npz} --epochs 4 --sparsity 0.8 --out o"


def damage(path, how):
    content = Path(path).read_bytes()
    Path(path).unlink()
    if how == "cut":
        Path(path).write_bytes(content[: len(content) // 2])
    elif how == "flipped":
        Path(path).write_bytes(content[:-300] + bytes([content[-300] ^ 1]) + content[-299:])


def contents(folder):
    files = [path for path in Path(folder).rglob("[!.]*") if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def at_step(number, action, monkeypatch):
    original, calls = TrainingStep.__call__, []

    def step(self, *arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        original(self, *arguments)

    monkeypatch.setattr(TrainingStep, "__call__", step)


def raising(error):
    def action():
        raise error

    return action


@pytest.mark.parametrize("how", ["gone", "cut", "flipped"])
def test_a_finished_run_builds_again_what_it_lost(cli, again, pruned_run, monkeypatch, how):
    monkeypatch.delattr(TrainingStep, "__call__")
    names = ["model.prunery", "dense.prunery", "weights.safetensors"]
    texts = ["config.yaml", "metrics.jsonl", "changes.json", "review.json"]
    for name in names if how == "flipped" else [*names, *texts, "report.html"]:
        damage(f"o/{name}", how)
    assert "--sparsity was 0.8, now 0.9" in cli(f"{again} --sparsity 0.9", 2).err
    assert "Warning" not in cli(again).err
    for name in [*names, *texts]:
        assert Path("o", name).read_bytes() == (pruned_run / name).read_bytes()
    (earlier,) = Path("o").glob("result.json.*")
    assert earlier.read_bytes() == (pruned_run / "result.json").read_bytes()
    assert result_of("o")["by_class"] == result_of(pruned_run)["by_class"]
    assert "</html>" in Path("o/report.html").read_text()
    assert len(list(Path("o").glob("model.prunery.*"))) == (how != "gone")


@pytest.mark.parametrize(
    ("names", "how", "message"),
    [
        ("run.json", "gone", "run.json is lost. Only run.json says"),
        ("run.json", "cut", "choose another --out"),
        ("result.json", "cut", "result.json is damaged"),
        ("model.prunery stages/pruned.safetensors", "gone", "needs o/stages/pruned.safetensors"),
        ("checkpoint.pt", "cut", "checkpoint.pt is damaged"),
        ("stages/dense.safetensors", "cut", "dense.safetensors is damaged"),
    ],
)
def test_what_cannot_be_built_again_is_named_and_left(cli, again, names, how, message):
    for name in names.split():
        damage(f"o/{name}", how)
    if names.startswith(("checkpoint", "stages")):
        os.remove("o/result.json")
    before = contents("o")
    assert message in cli(again, 2).err
    assert contents("o") == before


def test_a_report_names_what_its_run_lost_and_the_run_mends_the_page(cli, again):
    names = ["config.yaml", "dense.prunery", "changes.json", "review.json"]
    for name in names:
        os.remove(f"o/{name}")
    Path("o/metrics.jsonl").write_text(json.dumps(metrics_of("o")[0]) + "\n")
    assert f"{', '.join(names)}, metrics.jsonl. The run's own command" in cli("report o").err
    os.remove("o/metrics.jsonl")
    cli("report o")
    assert "loss by epoch" not in Path("o/report.html").read_text()
    cli(again)
    assert "loss by epoch" in Path("o/report.html").read_text()
    assert cli("report o").err == ""


def test_what_has_no_source_left_is_named_and_the_page_is_kept(cli, again):
    names = ["dense.prunery", "changes.json", "metrics.jsonl"]
    for name in (*names, "stages/dense.safetensors", "checkpoint.pt"):
        os.remove(f"o/{name}")
    before, printed = contents("o"), cli(again).err
    assert f"{', '.join(names)}. Building them again needs o/stages/dense" in printed
    assert contents("o") == before


@pytest.mark.parametrize("command", ["prune --weights {}", "train --quantize int16"])
def test_a_dense_model_with_no_stage_of_its_own_is_built_again(cli, npz, dense_weights, command):
    command = f"{command.format(dense_weights)} {TINY} --dataset {npz} --epochs 2 --out o"
    cli(command)
    before = contents("o")
    os.remove("o/dense.prunery")
    assert "dense.prunery. The run is finished again" in cli(command).err
    after = contents("o")
    assert after.keys() - before.keys() == {Path(p.name) for p in Path("o").glob("result.json.*")}
    assert all(after[name] == before[name] for name in before if name.suffix == ".prunery")


def test_a_model_that_the_user_put_in_an_unfinished_run_is_kept(cli, again):
    os.remove("o/result.json")
    Path("o/model.prunery").write_text("mine")
    printed = cli(again).err
    (kept,) = Path("o").glob("*.prunery.*")
    assert kept.read_text() == "mine" and f"is kept as {kept}" in printed


def test_a_result_with_earlier_keys_opens(cli, again):
    facts = {"number": "int16", "val_images": 9, "logit_error": 0.1, "fine": ["0"], "wide": ["3"]}
    facts |= {"float_val_accuracy": 90, "int16_val_accuracy": 90, "float_test_accuracy": 90}
    Path("o/result.json").write_text(json.dumps(result_of("o") | {"quantization": facts}))
    read = json.loads(cli("report o --json").out)["quantization"]
    assert (read["weights_16bit"], read["in_float32"]) == (["0"], ["3"])


@pytest.mark.parametrize("change", [None, {"digests": None}, {"seed": "one"}, {"settings": []}])
def test_every_command_gives_the_cure_for_a_bad_record(cli, again, change):
    record = Path("o/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | (change or {})))
    if not change:
        record.unlink()
    studied = cli("report . --study --out r").out
    for printed in (cli(again, 2).err, cli("report o").err, studied):
        assert "Put it back from a copy" in printed


def test_stages_left_by_emptying_a_folder_are_not_taken_for_a_new_runs(cli, again):
    for path in Path("o").glob("*.*"):
        path.unlink()
    assert "its stages" in cli(f"{again} --sparsity 0.5", 2).err


def test_a_lost_stage_and_cut_metrics_give_each_epoch_once(cli, again, pruned_run, monkeypatch):
    damage("o/metrics.jsonl", "cut")
    Path("o/metrics.jsonl").write_bytes(Path("o/metrics.jsonl").read_bytes() + b'{"st')
    assert "metrics.jsonl is damaged" in cli("report o").err
    shutil.rmtree("o")
    at_step(55, raising(KeyboardInterrupt), monkeypatch)
    cli(again, 130)
    shutil.rmtree("o/stages")
    damage("o/metrics.jsonl", "cut")
    assert "prune 1/4" not in cli(again).err
    assert [e["loss"] for e in metrics_of("o")] == [e["loss"] for e in metrics_of(pruned_run)]
    assert result_of("o")["weights_digest"] == result_of(pruned_run)["weights_digest"]


def test_a_folder_moved_mid_run_stops_it_and_goes_on_under_its_new_name(cli, npz, monkeypatch):
    command = f"train {TINY} --dataset {npz} --epochs 2 --tensorboard --out"
    at_step(15, lambda: os.rename("o", "moved"), monkeypatch)
    assert "deleted or moved" in cli(f"{command} o", 2).err
    assert not Path("o").exists()
    assert "train 1/2" not in cli(f"{command} moved").err


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (1, RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate")),
        (25, torch.OutOfMemoryError("CUDA")),
    ],
)
def test_a_smaller_batch_cures_a_lack_of_memory(cli, npz, monkeypatch, step, error):
    command = f"prune {TINY} --dataset {npz} --dense-epochs 1 --epochs 2 --out o"
    at_step(step, raising(error), monkeypatch)
    assert "smaller --batch-size" in cli(command, 2).err
    assert ("dense 1/1" in cli(f"{command} --batch-size 12").err) == (step == 1)
    assert ("with --batch-size 16" in Path("o/config.yaml").read_text()) == (step > 1)
    assert result_of("o")["epochs"] == {"dense": 1, "prune": 2}
    assert "--batch-size was 12, now 8" in cli(f"{command} --batch-size 8", 2).err


def test_a_batch_that_cannot_fit_is_refused_before_it_is_tried(cli, npz, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 200_000)
    command = f"train {TINY} --dataset {npz} --epochs 1 --precision float32 --out o"
    assert "smaller --batch-size" in cli(f"{command} --batch-size 128", 2).err
    assert not Path("o").exists()
    cli(command)


def test_the_first_releases_run_is_handed_back_whole(cli, npz):
    shutil.copytree(OLD_RUN, "study/old")
    settings = {"config": OLD_RUN / "config.yaml", "out": "study/old"}
    command = f"prune --config {settings['config']} --dataset {npz} --out study/old"
    assert "finished already" in cli(command).err
    cli("report study/old")
    assert len(json.loads(cli("report study --study --json").out)["cells"]) == 1
    prunery.prune("tests.nets:tiny", npz, **settings)
    assert contents("study/old").items() >= contents(OLD_RUN).items()
    damage("study/old/config.yaml", "cut")
    assert "config.yaml" in cli(f"{command} --lr 0.5", 2).err


def test_a_home_folder_and_a_name_that_is_not_utf8(cli, npz, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    name = os.fsdecode(b"r\xe9sultats")
    write_atomically(Path("home/s.yaml"), f"out: {json.dumps('~/' + name)}")
    command = f"train {TINY} --dataset {npz} --epochs 1 --tensorboard --config ~/s.yaml"
    for words in (command, command, f"export ~/{name} --out ~/m.onnx", "report ~ --out ~/r"):
        cli(words)
    assert {path.name for path in Path("home").iterdir()} == {name, "s.yaml", "m.onnx", "r"}
    assert not Path("~").exists()
    shutil.copy(next(Path("home", name, "tensorboard").iterdir()), "events")
    assert [event.step for event in EventFileLoader("events").Load()] == [0, 1]
    assert "~nobody-at-all" in cli(f"{command} --dataset ~nobody-at-all", 2).err


def test_writers_at_once_all_succeed_and_leave_one_whole_file():
    path = Path("n" * 255)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write_atomically(path, bytes([n]) * 50_000), range(40)))
    assert list(Path().iterdir()) == [path]
    assert (len(path.read_bytes()), len(set(path.read_bytes()))) == (50_000, 1)


def test_outputs_replace_only_their_own_kind(cli, pruned_run):
    torch.save({"mine": torch.ones(1)}, "best.pt")
    for name in ("theirs.onnx", "report.tex"):
        Path(name).write_text("mine")
    before = contents(".")
    for flags in ("m.tflite", "best.pt", "best.pt --format torch", "theirs.onnx", "."):
        assert "--out" in cli(f"export {pruned_run} --out {flags}", 2).err
    assert "report.tex" in cli(f"report {pruned_run} --out .", 2).err
    assert contents(".") == before
    for name in ("m.onnx", "m.pt2") * 2:
        cli(f"export {pruned_run} --out {name}")
    assert torch.export.load("m.pt2").module()(torch.ones(1, 3, 8, 8)).shape == (1, 3)
    onnx.checker.check_model(edited := onnx.load("m.onnx"), full_check=True)
    edited.graph.name = "mine"
    onnx.save(edited, "m.onnx")
    with zipfile.ZipFile("m.pt2", "a") as archive:
        archive.writestr("notes", "mine")
    before = contents(".")
    for name in ("m.onnx", "m.pt2"):
        assert "edited since" in cli(f"export {pruned_run} --out {name}", 2).err
    assert contents(".") == before
