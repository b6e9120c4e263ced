"""What `train` and `prune` both do before and after their own work."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from prunery.commands.inputs.gather import Given, Inputs, gather_inputs
from prunery.commands.inputs.teacher import labelled_by
from prunery.commands.run.finish import Outcome, finish_run
from prunery.commands.run.review import Judge
from prunery.data.history import History
from prunery.data.split_record import write_split
from prunery.runs.claim import choose_seed, claimed
from prunery.runs.folder import RunFolder
from prunery.runs.lost_files import reopen
from prunery.runs.record import Record, as_recorded, run_name, with_absolute_paths
from prunery.runs.settings.run import FINE_TUNING_BATCH
from prunery.terminal import say
from prunery.train.feed import Feed
from prunery.train.hardware import faster_precision, open_hardware
from prunery.train.loop import Trainer
from prunery.train.memory import batch_too_large, check_batch_fits
from prunery.train.monitor import Monitor, open_monitor
from prunery.train.recipes.recipe import Recipe
from prunery.train.recipes.registry import warn_of_ignored
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.errors import is_out_of_memory

S = TypeVar("S", TrainSettings, Recipe)


def run_job(
    request: S,
    out: str | Path | None,
    given: Given,
    train: Callable[[S, Inputs, Trainer], Outcome],
    check: Callable[[S, Inputs], None] = lambda *_: None,
) -> RunFolder | None:
    """The finished folder; None on every rank but the first.

    `check` may refuse the job before anything is written.
    """
    request = with_absolute_paths(request)
    folder = RunFolder(out or Path("runs", run_name(request, *given.fingerprint())))
    request = as_recorded(request, folder)
    with open_hardware(request) as hardware, ExitStack() as stack:
        seed = hardware.from_leader(choose_seed(folder, request.seed))
        request = request.fixing(seed=seed)
        resumed = folder if hardware.from_leader(folder.holds_training) else None
        # The batch size may follow the model, so the first check takes the least default.
        least_batch = 0 if folder.finished else request.batch_size or FINE_TUNING_BATCH
        inputs = gather_inputs(
            request,
            dataclasses.replace(given, resumed=resumed),
            partial(check_batch_fits, hardware, least_batch),
        )
        settings = request.resolve(inputs.start)
        if settings.typed is not None:
            warn_of_ignored(settings.typed, settings)
        hardware = faster_precision(hardware, settings)
        if not folder.finished:
            check_batch_fits(hardware, settings.batch_size, inputs.model, inputs.data)
        check(settings, inputs)
        balanced = settings.balanced or inputs.data.balanced
        feed = Feed(inputs.data, hardware, settings.batch_size, balanced, inputs.layout)
        feed.check_batch_norm(inputs.model)
        if inputs.data.unlabelled:
            if hardware.leads:
                say("The images have no labels, so the dense model's answers stand in for them.")
            feed.data = labelled_by(inputs.model, feed)
            inputs = dataclasses.replace(inputs, data=feed.data)
        monitor, check_folder = Monitor(), lambda: None
        if hardware.leads:
            check_folder = stack.enter_context(claimed(folder, settings, inputs.digests))
            if folder.finished:
                reopen(folder)
            if folder.finished:
                say(f"{folder.path} is finished already.")
            else:
                data = inputs.data
                history = data.history or History(complete=not inputs.trained)
                write_split(folder, history.after((data.train, data.val, data.test)))
                _announce(settings, inputs, folder)
                monitor = stack.enter_context(open_monitor(settings, folder.path))
        if not hardware.from_leader(folder.finished):
            model = inputs.model.to(hardware.device)
            stack.enter_context(_naming_the_batch_if_memory_runs_out(folder, feed))
            trainer = Trainer(model, feed, folder, seed, monitor, settings.exclude, check_folder)
            outcome = train(settings, inputs, trainer)
            if inputs.pretrained is not None:
                judge = Judge(inputs.pretrained, inputs.data, saw_labels=False)
                outcome = dataclasses.replace(outcome, judge=judge)
            if hardware.leads:
                finish_run(settings, trainer, outcome)
        if not hardware.leads:
            return None
        return folder


@contextmanager
def _naming_the_batch_if_memory_runs_out(folder: RunFolder, feed: Feed) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # From whichever rank it struck, since torchrun now kills the others.
        dataclasses.replace(Record.read(folder), out_of_memory=True).write(folder)
        raise batch_too_large(feed.hardware, feed.rank_batch) from None


def _announce(settings: S, inputs: Inputs, folder: RunFolder) -> None:
    data = inputs.data
    say(
        f"{settings.model_name} on {len(data.train):,} training, {len(data.val):,} validation and "
        f"{len(data.test):,} test images of {'x'.join(map(str, data.shape))}, "
        f"{len(data.classes)} classes, seed {settings.seed}"
    )
    if data.test_from_train and inputs.trained and not (data.unlabelled or data.history):
        say("There is no test split, so one is drawn. A model trained on it will score too high.")
    say(f"{'Resuming' if folder.checkpoint.exists() else 'Writing to'} {folder.path}")
