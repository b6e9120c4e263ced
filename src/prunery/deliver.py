"""From a module with zeros in it to something smaller, and back."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from prunery.convert.capture import capture
from prunery.convert.to_torch import to_torch
from prunery.errors import PruneryError
from prunery.graph.model_file import ModelFile, read_model, write_model
from prunery.graph.shrink import shrink
from prunery.images.preprocess import Preprocess
from prunery.runs.folder import model_path


def compact(model: nn.Module, example: Tensor) -> nn.Module:
    """A new module in eval mode with the same outputs: BatchNorm folded, dead channels gone."""
    device = next(model.parameters(), example).device
    return to_torch(shrink(capture(model, example))).to(device)


def count_macs(model: nn.Module, example: Tensor) -> int:
    """Multiply-accumulates of convolutions and linear layers for one image, by shape."""
    return capture(model, example).macs()


def save(
    model: nn.Module,
    example: Tensor,
    path: str | Path,
    classes: Sequence[str] | None = None,
    preprocess: Preprocess | Mapping[str, Any] | None = None,
) -> Path:
    """Write the model file. `preprocess` has the `mean` and `std` that `predict` should apply."""
    if isinstance(preprocess, Mapping):
        if not set(preprocess) <= {"mean", "std"}:
            raise PruneryError("preprocess takes mean and std; the size is the example's.")
        preprocess = Preprocess(**preprocess)
    names = None if classes is None else tuple(map(str, classes))
    write_model(ModelFile(shrink(capture(model, example)), names, preprocess), path)
    return Path(path)


def load(path: str | Path) -> nn.Module:
    """A model file, or a run folder's, as a module in eval mode."""
    return to_torch(read_model(model_path(path)).graph)
