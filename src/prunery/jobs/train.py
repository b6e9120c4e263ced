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


def run_train(settings: TrainSettings, out: str | Path | None = None) -> RunFolder | None:
    return run_job(settings, out, Given(), _train)


def _train(settings: TrainSettings, _inputs: Inputs, trainer: Trainer) -> Outcome:
    warn_of_short_soft_pruning(settings)
    trainer.run_stage(
        "train", [training_phase("train", settings, trainer.model, trainer.feed.example())]
    )
    return Outcome("train", None, {"recipe": None if settings.prune == "none" else settings.prune})


def warn_of_short_soft_pruning(settings: TrainSettings) -> None:
    epochs, first = settings.epochs, settings.prune_start_epoch
    regrows = settings.removes_filters and settings.pruning_rate < 1 and first < settings.fixed_from
    if regrows and epochs < TrainSettings.epochs:
        # Half an epoch less, so that rounding cannot move the epoch.
        fraction = round((epochs - first - 0.5) / epochs, 3)
        warnings.warn(
            f"Until epoch {settings.fixed_from}, pruned filters grow back and can push good ones "
            f"out. The paper has {TrainSettings.epochs} epochs to recover in, and a shorter run "
            f"can lose many points. --fixed-fraction {fraction} holds them at zero from the first "
            "pruning on.",
            PruneryWarning,
            stacklevel=1,
        )
