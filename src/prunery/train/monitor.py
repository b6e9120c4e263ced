"""Showing a run as it goes: progress, TensorBoard, and Weights & Biases."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from prunery.extras import import_extra
from prunery.runs.result import stage_label
from prunery.runs.settings.run import RunSettings
from prunery.terminal import duration, messages, say
from prunery_runtime.errors import PruneryError

Curves = Callable[[dict[str, float], int], None]
_SECONDS_BETWEEN_PLAIN_LINES = 60


class Monitor:
    """This base shows nothing, as on every rank but the first."""

    steps = done = 0
    # By time.monotonic: when the whole run is to end, if that is set.
    deadline: float | None = None

    @property
    def steps_left(self) -> int:
        return self.steps - self.done

    def begin_stage(self, steps: int) -> None:
        pass

    def step(self, label: str) -> None:
        pass

    def epoch(self, record: dict[str, Any], epochs: int, number: int) -> None:
        pass


class _LiveMonitor(Monitor):
    def __init__(self, bar: Progress, curves: list[Curves]) -> None:
        self.bar, self.curves = bar, curves
        self.task = bar.add_task("", left="", visible=False)

    def begin_stage(self, steps: int) -> None:
        self.steps, self.done = steps, 0
        self.started = self.last_line = time.monotonic()

    def _time_left(self) -> str:
        if self.deadline:
            return f"{duration(max(0, self.deadline - time.monotonic()))} left"
        pace = (time.monotonic() - self.started) / self.done
        return f"{duration(pace * self.steps_left)} left"

    def step(self, label: str) -> None:
        self.done += 1
        left, going = self._time_left(), self.done < self.steps
        self.bar.update(
            self.task,
            description=label,
            completed=self.done,
            total=self.steps,
            left=left,
            visible=going,
        )
        if self.bar.disable and time.monotonic() - self.last_line > _SECONDS_BETWEEN_PLAIN_LINES:
            self._line(f"{label}  ...")

    def epoch(self, record: dict[str, Any], epochs: int, number: int) -> None:
        self._line(
            f"{stage_label(record['phase'])} {record['epoch']}/{epochs}  "
            f"loss {record['loss']:.3f}  validation {record['val_accuracy']:.1f}%  "
            f"sparsity {record['sparsity']:.2%}"
        )
        scalars = {name: record[name] for name in ("loss", "val_accuracy", "sparsity", "lr")}
        scalars |= {f"losses/{name}": loss for name, loss in record["losses"].items()}
        for write in self.curves:
            write(scalars, number)

    def _line(self, text: str) -> None:
        say(f"{text}  ({self._time_left()})")
        self.last_line = time.monotonic()


def check_loggers(settings: RunSettings) -> None:
    """TensorBoard is on by default, so its lack is a fault only if it was asked for by name."""
    if settings.wandb:
        import_extra("wandb", "--wandb")
    if settings.tensorboard and "tensorboard" in (settings.typed or ()):
        import_extra("tensorboard", "--tensorboard")


@contextmanager
def open_monitor(settings: RunSettings, folder: Path) -> Iterator[Monitor]:
    curves: list[Curves] = []
    with ExitStack() as stack:
        if settings.tensorboard and find_spec("tensorboard"):
            curves.append(stack.enter_context(_tensorboard(folder)))
        if settings.wandb:
            curves.append(stack.enter_context(_wandb(settings, folder)))
        columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[left]}")
        bar = Progress(*columns, console=messages, transient=True, disable=not messages.is_terminal)
        yield _LiveMonitor(stack.enter_context(bar), curves)


@contextmanager
def _tensorboard(folder: Path) -> Iterator[Curves]:
    # SummaryWriter takes only UTF-8 paths, and fails in a thread of its own.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    (folder / "tensorboard").mkdir(exist_ok=True)
    with (folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}").open("ab") as file:
        records = RecordWriter(file)
        records.write(Event(file_version="brain.Event:2").SerializeToString())

        def write(scalars: dict[str, float], number: int) -> None:
            values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
            event = Event(wall_time=time.time(), step=number, summary={"value": values})
            records.write(event.SerializeToString())
            file.flush()

        yield write


@contextmanager
def _wandb(settings: RunSettings, folder: Path) -> Iterator[Curves]:
    name = hashlib.sha256(os.fsencode(f"{folder.resolve()} {settings.seed}")).hexdigest()[:16]
    wandb = import_extra("wandb", "--wandb")
    try:
        run = wandb.init(
            project=settings.wandb,
            name=folder.name,
            id=name,
            resume="allow",
            dir=str(folder),
            config=settings.as_dict(),
        )
    except (wandb.Error, UnicodeError) as error:
        raise PruneryError(f"Weights & Biases: {error}") from None
    with run:
        yield lambda scalars, number: run.log(scalars, step=number)
