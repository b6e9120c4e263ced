"""Make an image classifier really smaller and really faster."""

import importlib
from typing import TYPE_CHECKING, Any

from prunery.errors import PruneryError, PruneryWarning

if TYPE_CHECKING:
    from prunery.deliver import compact, count_macs, load, save
    from prunery.engine.engine import Engine
    from prunery.images.preprocess import Preprocess
    from prunery.jobs.api import prune
    from prunery.objectives import contrastive_loss
    from prunery.pruning.filters import prune_filters
    from prunery.pruning.one_shot import prune_weights

__version__ = "0.1.0"
__all__ = [
    "Engine",
    "Preprocess",
    "PruneryError",
    "PruneryWarning",
    "compact",
    "contrastive_loss",
    "count_macs",
    "load",
    "prune",
    "prune_filters",
    "prune_weights",
    "save",
]

# Imported on first use, so that serving needs no torch and --help answers at once.
_HOMES = dict.fromkeys(("compact", "count_macs", "load", "save"), "deliver") | {
    "Engine": "engine.engine",
    "Preprocess": "images.preprocess",
    "contrastive_loss": "objectives",
    "prune": "jobs.api",
    "prune_filters": "pruning.filters",
    "prune_weights": "pruning.one_shot",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prunery' has no attribute {name!r}")
    return getattr(importlib.import_module(f"prunery.{_HOMES[name]}"), name)
