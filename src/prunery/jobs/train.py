"""The `train` job."""

from pathlib import Path

from prunery.jobs.dense import train_dense
from prunery.jobs.finish import Outcome
from prunery.jobs.inputs import Given, Inputs
from prunery.jobs.runner import run_job
from prunery.runs.folder import RunFolder
from prunery.settings.train import TrainSettings
from prunery.training.loop import Trainer


def run_train(settings: TrainSettings, out: str | Path | None = None) -> RunFolder | None:
    return run_job(settings, out, Given(), _train)


def _train(settings: TrainSettings, _inputs: Inputs, trainer: Trainer) -> Outcome:
    train_dense("train", settings, trainer)
    return Outcome("train", None, {"recipe": None if settings.prune == "none" else settings.prune})
