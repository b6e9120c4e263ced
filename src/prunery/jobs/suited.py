"""The defaults that depend on the model, which is known only once the run has its name."""

import warnings
from dataclasses import replace
from typing import Any, TypeVar

from prunery.errors import PruneryWarning
from prunery.jobs.inputs import Given, Inputs
from prunery.settings.run import RunSettings

S = TypeVar("S", bound=RunSettings)


def suited_to(settings: S, inputs: Inputs, given: Given) -> S:
    """What the user gave stays, and so does what an unfinished run recorded."""
    facts: dict[str, Any] = {"pretrained": inputs.pretrained is not None}
    if inputs.has_attention:
        facts["optimizer"] = "adamw"
    if inputs.patch_embedding:
        # Its weights are the smallest, so it would be stripped first, and all else depends on it.
        facts["exclude"] = (inputs.patch_embedding,)
    if (
        inputs.trained
        and not settings.starts_trained
        and (given.model is None or inputs.has_attention)
    ):
        # A model that brings its own weights gets the defaults of one given --weights.
        facts["weights"] = "its own"
    blind, suited = settings.resolve(settings.given), settings.resolve(settings.given, facts)
    changes = {
        name: getattr(suited, name)
        for name in settings.binding()
        if getattr(settings, name) == getattr(blind, name)
    }
    settings = replace(settings, **changes)
    if inputs.has_attention and settings.as_dict().get("optimizer") != "adamw":
        warnings.warn(
            "This run trains a transformer with SGD, which can undo what it knows. `train` and the "
            "recipes straight-through and filters take --optimizer adamw.",
            PruneryWarning,
            2,
        )
    return settings
