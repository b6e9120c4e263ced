"""What `train` and `prune` both do before and after their own work."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from prunery.jobs.delivery import Outcome, deliver
from prunery.jobs.inputs import Given, Inputs, gather_inputs
from prunery.jobs.restore import note_model_digest, restore
from prunery.paths import user_path
from prunery.runs.claim import choose_seed, claimed, run_name
from prunery.runs.folder import RunFolder
from prunery.runs.record import Record, warn_if_unchecked
from prunery.settings.prune import PruneSettings
from prunery.settings.train import TrainSettings
from prunery.terminal import say
from prunery.training.feed import Feed
from prunery.training.hardware import open_hardware
from prunery.training.loop import Trainer
from prunery.training.memory import batch_too_large, check_batch_fits, is_out_of_memory
from prunery.training.monitor import Monitor, open_monitor

S = TypeVar("S", bound=TrainSettings | PruneSettings)


@dataclass(frozen=True)
class Work:
    """A job's name, a check that may refuse it before anything is written, and its training."""

    command: str
    check: Callable[[Any, Inputs], None]
    train: Callable[[Any, Inputs, Trainer], Outcome]


def run_job(
    work: Work, settings: TrainSettings | PruneSettings, out: str | Path | None, given: Given
) -> RunFolder | None:
    """The finished folder; None on every rank but the first."""
    settings = with_absolute_paths(settings.resolved())
    folder = RunFolder(out or Path("runs", run_name(settings, *given.fingerprint())))
    with open_hardware(settings) as hardware, ExitStack() as stack:
        seed = hardware.from_leader(choose_seed(folder, settings.seed))
        settings = dataclasses.replace(settings, seed=seed)
        inputs = gather_inputs(settings, given)
        work.check(settings, inputs)
        feed = Feed(
            inputs.data, hardware, settings.batch_size or 1, settings.balanced, inputs.layout
        )
        feed.check_batch_norm(inputs.model)
        if not folder.finished:
            check_batch_fits(inputs.model, feed)
        monitor, check_folder = Monitor(), lambda: None
        if hardware.leads:
            check_folder = stack.enter_context(
                claimed(folder, work.command, settings, inputs.digests)
            )
            if folder.finished:
                say(f"{folder.path} is finished already.")
                restore(folder, inputs)
                warn_if_unchecked(folder)
            else:
                _announce(settings, inputs, folder)
                monitor = stack.enter_context(open_monitor(settings, folder.path))
        if not hardware.from_leader(folder.finished):
            model = inputs.model.to(hardware.device)
            stack.enter_context(_naming_the_batch_if_memory_runs_out(folder, feed))
            trainer = Trainer(model, feed, folder, seed, monitor, settings.exclude, check_folder)
            outcome = work.train(settings, inputs, trainer)
            if hardware.leads:
                deliver(work.command, settings, trainer, outcome)
                note_model_digest(folder)
        return folder if hardware.leads else None


@contextmanager
def _naming_the_batch_if_memory_runs_out(folder: RunFolder, feed: Feed) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # From whichever rank it struck, since torchrun now kills the others.
        dataclasses.replace(Record.read(folder), out_of_memory=True).write(folder)
        raise batch_too_large(feed) from None


def with_absolute_paths(settings: S) -> S:
    """So that config.yaml repeats the run from any folder."""
    paths: dict[str, Any] = {}
    for name in ("dataset", "weights", "pretrained_weights"):
        value = getattr(settings, name)
        if value and user_path(value).exists():
            paths[name] = str(user_path(value).resolve())
    return dataclasses.replace(settings, **paths)


def _announce(settings: S, inputs: Inputs, folder: RunFolder) -> None:
    data = inputs.data
    say(
        f"{settings.arch} on {len(data.train):,} training, {len(data.val):,} validation and "
        f"{len(data.test):,} test images of {'x'.join(map(str, data.shape))}, "
        f"{len(data.classes)} classes, seed {settings.seed}"
    )
    if data.test_from_train and inputs.trained:
        say("There is no test split, so one is drawn. A model trained on it will score too high.")
    say(f"{'Resuming' if folder.checkpoint.exists() else 'Writing to'} {folder.path}")
