"""The defaults that depend on the model, which is known only once the run has its name."""

from dataclasses import replace
from typing import TypeVar

from prunery.jobs.inputs import Inputs
from prunery.settings.run import RunSettings

S = TypeVar("S", bound=RunSettings)


def suited_to(settings: S, inputs: Inputs) -> S:
    """What the user gave stays, and so does what a run that has begun recorded."""
    if settings.recorded:
        return replace(settings, start=inputs.start)
    # Its weights are the smallest, so it would be stripped first, and all else depends on it.
    whole = {"exclude": (name,)} if (name := inputs.start.patch_embedding) else {}
    blind = settings.resolve(settings.given)
    suited = settings.resolve(settings.given, whole, start=inputs.start)
    changes = {
        name: getattr(suited, name)
        for name in settings.binding()
        if getattr(settings, name) == getattr(blind, name)
    }
    return replace(settings, start=inputs.start, **changes)
