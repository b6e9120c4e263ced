"""The smallest, fastest image classifier for your photos and your budget."""

import importlib
from typing import TYPE_CHECKING, Any

from prunery_runtime import __version__
from prunery_runtime.errors import PruneryError, PruneryWarning, RunFailedError

if TYPE_CHECKING:
    from prunery.commands.api import fit, prune
    from prunery.commands.modules import compact, count_macs, load, save
    from prunery.objectives import contrastive_loss
    from prunery.pruning.one_shot import prune_filters, prune_weights
    from prunery_runtime.engine.engine import Engine
    from prunery_runtime.images.preprocess import Preprocess

__all__ = [
    "Engine",
    "Preprocess",
    "PruneryError",
    "PruneryWarning",
    "RunFailedError",
    "__version__",
    "compact",
    "contrastive_loss",
    "count_macs",
    "fit",
    "load",
    "prune",
    "prune_filters",
    "prune_weights",
    "save",
]

# Imported on first use, so that serving needs no torch and --help answers at once.
_HOMES = dict.fromkeys(("compact", "count_macs", "load", "save"), "prunery.commands.modules") | {
    "Engine": "prunery_runtime",
    "Preprocess": "prunery_runtime",
    "contrastive_loss": "prunery.objectives",
    "fit": "prunery.commands.api",
    "prune": "prunery.commands.api",
    "prune_filters": "prunery.pruning.one_shot",
    "prune_weights": "prunery.pruning.one_shot",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prunery' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
