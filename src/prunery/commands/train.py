"""The `train` job."""

from pathlib import Path

from prunery.commands.inputs.gather import Given, Inputs
from prunery.commands.run.finish import Outcome
from prunery.commands.run.runner import run_job
from prunery.runs.folder import RunFolder
from prunery.train.dense import train_dense
from prunery.train.loop import Trainer
from prunery.train.recipes.training import TrainSettings


def run_train(settings: TrainSettings, out: str | Path | None = None) -> RunFolder | None:
    return run_job(settings, out, Given(), _train)


def _train(settings: TrainSettings, _inputs: Inputs, trainer: Trainer) -> Outcome:
    train_dense("train", settings, trainer)
    return Outcome("train", None, {"recipe": None if settings.prune == "none" else settings.prune})
