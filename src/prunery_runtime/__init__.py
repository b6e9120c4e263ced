"""Run a prunery model file, with no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from prunery_runtime.errors import PruneryError, PruneryWarning

if TYPE_CHECKING:
    from prunery_runtime.engine.engine import Engine
    from prunery_runtime.images.preprocess import Preprocess

__version__ = "0.1.0"
__all__ = ["Engine", "Preprocess", "PruneryError", "PruneryWarning"]

# Imported on first use, so that `prunery --help` loads no compiler.
_HOMES = {"Engine": "engine.engine", "Preprocess": "images.preprocess"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prunery_runtime' has no attribute {name!r}")
    return getattr(importlib.import_module(f"prunery_runtime.{_HOMES[name]}"), name)
