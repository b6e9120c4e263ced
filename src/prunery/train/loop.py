"""The training loop and its checkpoint. It knows no method by name."""

import copy
import io
import math
import time
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunery.importers.models.weights import read_state, restore_state, state_copy, write_state
from prunery.pruning.scope import prunable_weights, sparsity_of
from prunery.runs.folder import RunFolder
from prunery.runs.result import stage_label
from prunery.terminal import say
from prunery.train.divergence import MOST_RECOVERIES, accuracy_fault, loss_fault, recovered_share
from prunery.train.feed import Feed, derived_seed
from prunery.train.monitor import Monitor
from prunery.train.phase import Phase
from prunery.train.step import TrainingStep
from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import PruneryError


class Trainer:
    """Runs stages, each a list of phases, on one model, and resumes from its last epoch.

    Each epoch is seeded from its place in the run, so a checkpoint needs no generator state.
    """

    def __init__(
        self,
        model: nn.Module,
        feed: Feed,
        folder: RunFolder,
        seed: int,
        monitor: Monitor,
        exclude: Sequence[str] = (),
        check_folder: Callable[[], None] = lambda: None,
    ) -> None:
        self.model, self.feed, self.folder = model, feed, folder
        self.seed, self.monitor, self.hardware = seed, monitor, feed.hardware
        self.weights = prunable_weights(model, exclude)
        self.check_folder = check_folder
        self.stage_order: dict[str, int] = {}
        self.saved = read_checkpoint(folder.checkpoint)
        under_way = self.saved and self.saved["stage"]
        self.history: list[dict[str, Any]] = [
            epoch
            for epoch in (self.saved["history"] if self.saved else folder.read_metrics())
            if epoch["stage"] == under_way or folder.stage_weights(epoch["stage"]).exists()
        ]

    def turn_to(self, model: nn.Module, feed: Feed) -> None:
        """For a run whose stages train different nets."""
        self.model, self.feed, self.weights = model, feed, prunable_weights(model)

    def run_stage(self, stage: str, phases: Sequence[Phase]) -> None:
        """Leave the model as the stage ends it, training only what has not been trained."""
        weights = self.folder.stage_weights(stage)
        self.stage_order.setdefault(stage, len(self.stage_order))
        if self.hardware.from_leader(weights.exists()) or not phases:
            self._load_stage(weights)
            if self.hardware.leads:
                self._write_metrics()
            return
        saved = None
        if self.saved and self.saved["stage"] == stage:
            saved, self.saved = self.saved, None
        else:
            self.history = [epoch for epoch in self.history if epoch["stage"] != stage]
        if saved:
            phases = phases[[phase.name for phase in phases].index(saved["phase"]) :]
        epochs_left = sum(phase.epochs for phase in phases) - (saved["epoch"] if saved else 0)
        self.monitor.begin_stage(epochs_left * self.feed.steps_per_epoch)
        for phase in phases:
            self._run_phase(stage, phase, saved)
            saved = None
        if self.hardware.leads:
            self._write_metrics()
            write_state(self.model, weights)
            # The optimiser's and pruner's state is several times the model, and no longer needed.
            write_checkpoint(self.folder.checkpoint, {"stage": None, "history": self.history})

    def _load_stage(self, weights: Path) -> None:
        try:
            restore_state(self.model, read_state(weights))
        except (PruneryError, RuntimeError):
            raise PruneryError(
                f"{weights} is damaged, or is not this model's. Delete it and run again: "
                "only that stage is trained afresh."
            ) from None

    def _write_metrics(self) -> None:
        self.check_folder()
        # A stage that was lost is trained again after those that follow it.
        self.history.sort(key=lambda epoch: self.stage_order.get(epoch["stage"], math.inf))
        self.folder.write_metrics(self.history)

    def _run_phase(self, stage: str, phase: Phase, saved: dict[str, Any] | None) -> None:
        torch.manual_seed(derived_seed(self.seed, phase.name))
        objective = phase.objective().to(self.hardware.device)
        pruner = phase.pruner(phase.epochs * self.feed.steps_per_epoch)
        step = TrainingStep(
            self.model, objective, pruner, phase, self.feed.normalise, self.hardware
        )
        epoch, best, recoveries = 0, None, 0
        if saved:
            step.load_state_dict(saved)
            epoch, best, recoveries = saved["epoch"], saved["best"], saved.get("recoveries", 0)
        else:
            pruner.end_epoch(0)
        began = time.perf_counter()
        while epoch < phase.epochs and not _out_of_patience(phase, epoch, best):
            epoch += 1
            started = time.perf_counter()
            record, recoveries = self._epoch_with_recovery(phase, epoch, step, recoveries)
            record = {"stage": stage, **record, "sparsity": sparsity_of(self.weights.values())}
            objective.end_epoch(self.model, epoch)
            if phase.keep_epoch != "last" and pruner.at_target:
                by_loss = phase.keep_epoch == "least-loss"
                score = -record["loss"] if by_loss else record["val_accuracy"]
                if best is None or score > best["score"]:
                    best = {"score": score, "epoch": epoch, "model": state_copy(self.model)}
            self.history.append(record | {"seconds": time.perf_counter() - started})
            if self.hardware.leads:
                state = step.state_dict() | {"best": best, "recoveries": recoveries}
                state |= {"stage": stage, "phase": phase.name, "epoch": epoch}
                self.check_folder()
                write_checkpoint(self.folder.checkpoint, state | {"history": self.history})
                self._write_metrics()
            phase = _kept_to_time(phase, epoch, began, started)
            self.monitor.epoch(record, phase.epochs, len(self.history))
        if best:
            restore_state(self.model, best["model"])
        self.model.zero_grad()

    def _epoch_with_recovery(
        self, phase: Phase, epoch: int, step: TrainingStep, recoveries: int
    ) -> tuple[dict[str, Any], int]:
        """An epoch that diverges is undone and trained again, at a lower rate from then on."""
        good = copy.deepcopy(step.state_dict())
        rate = phase.optimisation.lr
        while True:
            record, fault = self._train_epoch(phase, epoch, step, recovered_share(rate, recoveries))
            if not fault:
                return record, recoveries
            where = f"epoch {epoch} of the {stage_label(phase.name)} phase"
            fault = f"Training diverged in {where}: {fault}."
            if recoveries == MOST_RECOVERIES:
                raise PruneryError(
                    f"{fault} That was at a rate of {rate:g}, and at {recoveries} "
                    f"lower ones. Check the rate, the images and --mean and --std. Earlier epochs "
                    f"are kept in {self.folder.path}" + self._dense_start_hint()
                )
            recoveries += 1
            step.load_state_dict(copy.deepcopy(good))
            if self.hardware.leads:
                lower = rate * recovered_share(rate, recoveries)
                say(f"{fault} It goes back to that epoch's start, at a rate of {lower:.3g}.")
            self.monitor.begin_stage(self.monitor.steps_left + step.count)

    def _train_epoch(
        self, phase: Phase, epoch: int, step: TrainingStep, rate_share: float
    ) -> tuple[dict[str, Any], str | None]:
        """The epoch's record, or what went wrong in it."""
        per_epoch, data = self.feed.steps_per_epoch, self.feed.data
        seed = derived_seed(self.seed, phase.name, epoch)
        torch.manual_seed(derived_seed(seed, self.hardware.rank))
        step.begin_epoch()
        first: dict[str, float] = {}
        for number, (images, labels) in enumerate(self.feed.epoch(seed), (epoch - 1) * per_epoch):
            rate = rate_share * phase.optimisation.rate_at(number, phase.epochs * per_epoch)
            starts_anew = not step.count or step.pruner.has_just_cut
            step(images, labels, rate)
            self.monitor.step(f"{stage_label(phase.name)} {epoch}/{phase.epochs}")
            if starts_anew:
                first = {n: max(v, first.get(n, v)) for n, v in step.latest_losses().items()}
            # Ever more seldom, since a read makes the device wait.
            elif step.count.bit_count() == 1 and not math.isfinite(step.mean_losses()["total"]):
                break
        losses = step.mean_losses()
        if fault := loss_fault(losses, first, len(data.classes)):
            return {}, fault
        if not all(parameter.isfinite().all() for parameter in step.parameters):
            return {}, "a weight is NaN or infinite"
        # A pruner may change weights by the statistics, which each rank gathers for itself.
        self.hardware.share_buffers(self.model)
        step.pruner.end_epoch(epoch)
        accuracy, total = self.feed.validation_accuracy(self.model), losses.pop("total")
        record = {"phase": phase.name, "epoch": epoch, "losses": losses, "loss": total, "lr": rate}
        fault = accuracy_fault(accuracy, phase.start_accuracy, len(data.val), len(data.classes))
        return record | {"val_accuracy": accuracy}, fault

    def _dense_start_hint(self) -> str:
        dense = self.folder.stage_weights("dense")
        return f"; --weights {dense} reuses the dense model." if dense.exists() else "."


def _kept_to_time(phase: Phase, epoch: int, began: float, last_began: float) -> Phase:
    """With as many epochs as fit at the last one's pace; but one more, in which the rate falls."""
    now = time.perf_counter()
    room = (phase.seconds - (now - began)) / (now - last_began)
    return replace(phase, epochs=round(min(phase.epochs, epoch + max(1, room))))


def _out_of_patience(phase: Phase, epoch: int, best: dict[str, Any] | None) -> bool:
    return bool(phase.patience and best and epoch - best["epoch"] >= phase.patience)


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    # Through memory, because torch's own writer reports a full disk as a RuntimeError.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        # torch writes checksums, but does not read them.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
        return content | {"stage": content["stage"], "history": list(content["history"])}
    except Exception as error:  # Each way of being damaged has its own exception type.
        raise PruneryError(
            f"{path} is damaged ({type(error).__name__}). Delete it and run again: "
            "only the stage that was under way starts afresh."
        ) from None
