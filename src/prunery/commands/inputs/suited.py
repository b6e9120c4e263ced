"""The defaults that depend on the model, which is known only once the run has its name."""

from dataclasses import replace
from typing import TypeVar

from prunery.commands.inputs.gather import Inputs
from prunery.runs.settings.prune import PruneSettings
from prunery.runs.settings.run import RunSettings
from prunery.runs.settings.train import TrainSettings

S = TypeVar("S", bound=RunSettings)


def suited_to(settings: S, inputs: Inputs) -> S:
    """What the user gave stays, and so does what a run that has begun recorded."""
    if settings.recorded:
        return replace(settings, start=inputs.start)
    if isinstance(settings, TrainSettings) and isinstance(settings.stage_of, PruneSettings):
        recipe = replace(suited_to(settings.stage_of, inputs), dense_epochs=settings.epochs)
        return _changed(settings, settings.stage_of.dense_stage(), recipe.dense_stage())
    # Its weights are the smallest, so it would be stripped first, and all else depends on it.
    whole = {"exclude": (name,)} if (name := inputs.start.patch_embedding) else {}
    suited = settings.resolve(settings.given, whole, start=inputs.start)
    return _changed(settings, settings.resolve(settings.given), suited)


def _changed(settings: S, blind: RunSettings, suited: RunSettings) -> S:
    """`suited`, but for what has been set since `settings` were `blind`."""
    changes = {
        name: getattr(suited, name)
        for name in settings.binding()
        if getattr(settings, name) == getattr(blind, name)
    }
    return replace(settings, start=suited.start, **changes)
