"""The `train` job."""

import warnings
from pathlib import Path

from prunery.errors import PruneryWarning
from prunery.jobs.finish import Outcome
from prunery.jobs.inputs import Given, Inputs
from prunery.jobs.runner import run_job
from prunery.recipes.training import training_phase
from prunery.runs.folder import RunFolder
from prunery.settings.train import TrainSettings
from prunery.training.loop import Trainer

# At this learning rate, filters that grow back were measured to cost under two points.
_MILD_RATE = 0.01


def run_train(settings: TrainSettings, out: str | Path | None = None) -> RunFolder | None:
    return run_job(settings, out, Given(), _train)


def _train(settings: TrainSettings, _inputs: Inputs, trainer: Trainer) -> Outcome:
    if trainer.hardware.leads:
        warn_of_short_soft_pruning(settings)
    trainer.run_stage(
        "train", [training_phase("train", settings, trainer.model, trainer.feed.example())]
    )
    return Outcome("train", None, {"recipe": None if settings.prune == "none" else settings.prune})


def warn_of_short_soft_pruning(settings: TrainSettings) -> None:
    epochs, first = settings.epochs, settings.prune_start_epoch
    regrows = settings.removes_filters and settings.pruning_rate < 1 and first < settings.fixed_from
    if regrows and settings.lr > _MILD_RATE and epochs < TrainSettings.epochs:
        # Half an epoch less, so that rounding cannot move the epoch.
        fraction = round((epochs - first - 0.5) / epochs, 3)
        warnings.warn(
            f"At --lr {settings.lr:g}, pruned filters grow back far longer than the rest, and a "
            f"run shorter than the paper's {TrainSettings.epochs} epochs can lose many points. To "
            "depart from the paper and hold them at zero, start a new run with --fixed-fraction "
            f"{fraction}.",
            PruneryWarning,
            stacklevel=1,
        )
