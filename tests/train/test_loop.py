import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional

from prunery.data.dataset import prepare
from prunery.data.opening import open_source
from prunery.runs.claim import locked
from prunery.train import loop
from prunery.train.feed import Feed
from prunery.train.hardware import Hardware
from prunery.train.phase import Optimisation
from prunery.train.step import TrainingStep
from tests.helpers import TINY, blobs, metrics_of, result_of
from tests.nets import tiny

RECIPES = {
    "straight-through": "prune --sparsity 0.8 --regularize mixup cutout --length-cutout 2",
    "filters": "prune --recipe filters --keep 0.5",
    "iterative": "prune --recipe iterative --sparsity 0.8 --criterion wanda",
    "ce-only": "prune --recipe ce-only --sparsity 0.8 --criterion snip-it",
    "bacp": "prune --recipe bacp --sparsity 0.8 --pretrained-weights imagenet.pt",
    "soft-filter": "train --prune soft_filter --pruning-rate 0.7 --fixed-fraction 0.5",
    "search": "prune --max-drop 50 --epochs 1",
}


def interrupt_every(steps, monkeypatch):
    original, calls = TrainingStep.__call__, []

    def step(self, *arguments):
        calls.append(None)
        if len(calls) % steps == 0:
            raise KeyboardInterrupt
        original(self, *arguments)

    monkeypatch.setattr(TrainingStep, "__call__", step)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_stopped_in_every_epoch_ends_on_the_same_bits(recipe, cli, npz, monkeypatch):
    torch.save(tiny(7).state_dict(), "imagenet.pt")
    job, _, flags = RECIPES[recipe].partition(" ")
    dense = "--dense-epochs 2" if job == "prune" else ""
    command = f"{job} {TINY} --dataset {npz} --epochs 5 {dense} {flags}"
    cli(f"{command} --out whole")
    epochs = metrics_of("whole")
    interrupt_every(13, monkeypatch)
    for _ in epochs[1:]:
        assert "same command" in cli(f"{command} --out broken", 130).err
    cli(f"{command} --out broken")
    assert result_of("broken")["weights_digest"] == result_of("whole")["weights_digest"]
    assert [epoch["losses"] for epoch in metrics_of("broken")] == [
        epoch["losses"] for epoch in epochs
    ]


def test_only_an_epoch_at_the_target_can_be_kept(cli, npz, dense_weights, monkeypatch):
    original = TrainingStep.mean_losses
    rising = iter(range(100))
    monkeypatch.setattr(
        TrainingStep, "mean_losses", lambda self: original(self) | {"total": next(rising)}
    )
    cli(
        f"prune {TINY} --dataset {npz} --weights {dense_weights} --recipe ce-only "
        "--epochs 6 --sparsity 0.75 --out o"
    )
    assert metrics_of("o")[0]["sparsity"] < 0.7
    assert result_of("o")["sparsity"] == 0.75


def test_the_best_validation_epoch_is_kept_and_patience_ends_the_run(cli, npz, monkeypatch):
    command = f"train {TINY} --dataset {npz} --schedule constant"
    cli(f"{command} --epochs 2 --out two")
    scores = iter([10, 90, 20, 30, 99])
    monkeypatch.setattr(Feed, "validation_accuracy", lambda *_: next(scores))
    cli(f"{command} --epochs 9 --keep-epoch best-validation --patience 2 --out best")
    assert len(metrics_of("best")) == 4
    assert result_of("best")["weights_digest"] == result_of("two")["weights_digest"]


def test_the_step_schedule_agrees_with_torchs():
    optimizer = torch.optim.SGD(tiny().parameters(), 0.1)
    reference = torch.optim.lr_scheduler.MultiStepLR(optimizer, [60, 120, 160], 0.2)
    ours = Optimisation(0.1, 0, schedule="step", milestones=(0.3, 0.6, 0.8), gamma=0.2)
    for epoch in range(200):
        assert (
            ours.rate_at(7 * epoch, 1400)
            == ours.rate_at(7 * epoch + 6, 1400)
            == pytest.approx(reference.get_last_lr()[0])
        )
        optimizer.step()
        reference.step()


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_a_warm_up_and_its_fall_agree_with_torchs(schedule):
    optimizer, of_torch = torch.optim.SGD(tiny().parameters(), 0.1), torch.optim.lr_scheduler
    if schedule == "cosine":
        fall = of_torch.CosineAnnealingLR(optimizer, 30)
    else:
        fall = of_torch.LinearLR(optimizer, 1.0, 0.0, 30)
    reference = of_torch.SequentialLR(
        optimizer, [of_torch.LinearLR(optimizer, 0.1, 1, 9), fall], [10]
    )
    ours = Optimisation(0.1, 0, schedule=schedule, warmup=0.25)
    for step in range(40):
        assert ours.rate_at(step, 40) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def test_a_step_reads_nothing_back_from_the_device(cli, npz, dense_weights, monkeypatch):
    original, operations = TrainingStep._run, set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    def watched(self, *arguments):
        with Watch():
            original(self, *arguments)

    monkeypatch.setattr(TrainingStep, "_run", watched)
    for flags in (
        "--recipe bacp --pretrained-loss-weight 0",
        "--regularize mixup cutout --precision bf16",
    ):
        start = f"--subset 32 --weights {dense_weights}"
        cli(f"prune {TINY} --dataset {npz} {start} --epochs 3 --sparsity 0.5 {flags}")
    assert "convolution_backward" in operations
    assert not operations & {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


def test_balanced_sampling_evens_the_classes():
    np.savez("d.npz", **blobs(2000) | {"y_train": (np.arange(2000) % 20 == 0).astype(int)})
    feed = Feed(
        prepare(open_source("d.npz", None, None)),
        Hardware(torch.device("cpu")),
        50,
        True,
        torch.channels_last,
    )
    assert 0.45 < torch.cat([labels for _, labels in feed.epoch(1)]).float().mean() < 0.55


def test_a_kill_loses_no_finished_epoch(cli, npz):
    command = f"train {TINY} --dataset {npz} --epochs 25"
    with subprocess.Popen(
        [sys.executable, "-m", "prunery", *command.split(), "--out", "killed"]
    ) as run:
        while not Path("killed/metrics.jsonl").exists() and run.poll() is None:
            time.sleep(0.01)
        run.send_signal(signal.SIGKILL)
    assert "train 1/25" not in cli(f"{command} --out killed").err
    cli(f"{command} --out whole")
    assert result_of("killed")["weights_digest"] == result_of("whole")["weights_digest"]


def test_a_full_disk_keeps_the_last_checkpoint(cli, npz, monkeypatch):
    def full(_):
        if Path("o/metrics.jsonl").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    command = f"train {TINY} --dataset {npz} --epochs 3 --out o"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "Free some space" in cli(command, 2).err
    assert loop.read_checkpoint(Path("o/checkpoint.pt"))["epoch"] == 1
    assert not list(Path("o").glob("*.partial"))
    assert "train 1/3" not in cli(command).err


def test_a_loss_that_no_rate_mends_keeps_the_dense_model_and_says_so(cli, npz, monkeypatch):
    monkeypatch.setattr(functional, "kl_div", lambda student, *_, **__: student.sum() * torch.nan)
    message = cli(f"prune {TINY} --dataset {npz} --epochs 2 --out o", 2).err
    assert message.count("goes back") == 6 and "at 6 lower ones" in message
    assert "--weights o/stages/dense.safetensors" in message
    assert [epoch["phase"] for epoch in metrics_of("o")] == ["dense", "dense"]


def test_two_runs_cannot_share_a_folder(cli, npz):
    with locked(Path("o")):
        assert "Another run" in cli(f"train {TINY} --dataset {npz} --out o", 2).err


def test_curves_reach_tensorboard_and_wandb(cli, npz, monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    printed = cli(
        f"train {TINY} --dataset {npz} --epochs 2 --tensorboard --wandb tests --out o --json"
    )
    assert json.loads(printed.out)["epochs"] == {"train": 2}
    events = EventAccumulator("o/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(
        [epoch["loss"] for epoch in metrics_of("o")]
    )
    (record,) = Path("o/wandb").glob("offline-run-*/*.wandb")
    assert b"val_accuracy" in record.read_bytes()
