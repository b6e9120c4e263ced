"""A file's confidence goes with the module that is loaded from it, while its weights stay."""

from torch import nn

from prunery.importers.models.weights import state_digest
from prunery_runtime.graph.confidence import Confidence

_ATTRIBUTE = "_prunery_confidence"


def carrying(module: nn.Module, confidence: Confidence | None) -> nn.Module:
    if confidence:
        setattr(module, _ATTRIBUTE, (state_digest(module.state_dict()), confidence))
    return module


def carried_by(module: nn.Module) -> Confidence | None:
    digest, confidence = getattr(module, _ATTRIBUTE, (None, None))
    return confidence if confidence and digest == state_digest(module.state_dict()) else None
