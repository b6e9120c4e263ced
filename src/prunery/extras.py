"""The packages that only an extra installs."""

import importlib
from types import ModuleType

from prunery_runtime.errors import PruneryError

# The extra of pyproject.toml that installs each package.
EXTRAS = {
    "ray": "ray",
    "tensorboard": "tensorboard",
    "transformers": "hf",
    "wandb": "wandb",
    "ziglang": "wasm",
}


def import_extra(module: str, needed_by: str) -> ModuleType:
    """Import a module of an optional package. `needed_by` starts the error, as in "--wandb"."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise PruneryError(
            f"{needed_by} needs the {package} package, which prunery's `{EXTRAS[package]}` extra "
            f"installs: pip install {package}"
        ) from None
    return importlib.import_module(module)
