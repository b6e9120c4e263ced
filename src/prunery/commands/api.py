"""The main jobs, from Python."""

import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from prunery.commands.fit import run_fit
from prunery.commands.inputs.gather import Given
from prunery.commands.modules import load
from prunery.commands.prune import run_prune
from prunery.importers.models import hugging_face, inception
from prunery.importers.models.answers import probe_images
from prunery.importers.models.build import build_model
from prunery.importers.models.weights import read_state, restore_state
from prunery.importers.models.working_copy import copy_of, refresh_computed_weights
from prunery.runs.folder import RunFolder, versioned
from prunery.runs.report.verdict import require_success
from prunery.runs.result import Result as Figures
from prunery.runs.settings.fit import FitSettings
from prunery.runs.settings.yaml_file import read_yaml
from prunery.train.recipes.registry import settings_for
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.paths import is_onnx, user_path


class Result(SimpleNamespace):
    """The fields of result.json, with `model` (the module, zeros in place), `path` and `out`."""

    def __repr__(self) -> str:
        unlabelled = hasattr(self, "unlabelled")
        score = (
            f"{self.test_agreement:.2f}% agreement" if unlabelled else f"{self.test_accuracy:.2f}%"
        )
        return f"Result({score} at {self.sparsity:.2%} sparsity, {self.path})"


def fit(photos: str | Path, *, out: str | Path | None = None, **settings: Any) -> Result:
    """The best model for the photos within the limits. Keywords are the settings of `prunery fit`,
    with `from_run` for --from. A missed limit raises RunFailedError."""
    values = read_yaml(user_path(settings.pop("config"))) if "config" in settings else {}
    configured_out = values.pop("out", None)
    request = FitSettings.parse(values | settings | {"dataset": photos})
    folder = run_fit(request, out or configured_out)
    result = folder.read_result()
    if result.fit and result.fit["stopped"]:
        raise KeyboardInterrupt
    _judge(folder, result)
    channels, height, width = result.input_shape
    model = build_model(result.arch, len(result.classes), (channels, height, width)).eval()
    restore_state(model, read_state(folder.weights))
    return Result(**versioned(result.as_dict()), model=model, path=folder.model, out=folder.path)


def _judge(folder: RunFolder, result: Figures) -> None:
    require_success(folder, result)
    if result.verdict["level"] == "bad":
        warnings.warn(result.verdict["headline"], PruneryWarning, stacklevel=3)


def prune(
    model: nn.Module | str | Path,
    data: Any,
    *,
    val: Any = None,
    test: Any = None,
    sparsity: float | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Result | None:
    """Prune a copy of a trained module, or of what `--arch` takes.

    `data` is what `--dataset` takes, or a Dataset or DataLoader. Other keywords are the
    settings of `prunery prune`, with `goal` for --for.
    A missed budget or a collapsed model raises RunFailedError.
    Under torchrun, only the first rank gets a result.
    """
    model = str(model) if isinstance(model, Path) else model
    if not isinstance(model, nn.Module | str):
        raise PruneryError(
            f"The model must be an nn.Module or a name, not a {type(model).__name__}."
        )
    values = read_yaml(user_path(settings.pop("config"))) if "config" in settings else {}
    configured_out = values.pop("out", None)
    module = model if isinstance(model, nn.Module) else None
    if module is None:
        values["arch"] = model
    else:
        values = {"arch": type(module).__name__, "dense_epochs": 0} | values
    values["dataset"] = data if isinstance(data, str | Path) else type(data).__name__
    values |= settings | ({} if sparsity is None else {"sparsity": sparsity})
    parsed = settings_for("prune", values, typed=settings)
    parts = {"train": data, "val": val, "test": test}
    folder = run_prune(
        parsed,
        out or configured_out,
        Given(module, {k: v for k, v in parts.items() if v is not None}),
    )
    if folder is None:
        return None
    result = folder.read_result()
    _judge(folder, result)
    channels, height, width = result.input_shape
    if module is None and is_onnx(parsed.arch):
        module = load(parsed.arch, image_size=(height, width))
    elif module is None:
        module = build_model(
            parsed.arch,
            len(result.classes),
            (channels, height, width),
            imagenet_stem=parsed.pretrained,
            small_stem=parsed.small_stem,
        )
        if hugging_face.is_arch(parsed.arch):
            hugging_face.name_classes(module, result.classes)
    pruned = copy_of(module).eval()
    restore_state(pruned, read_state(folder.weights))
    if isinstance(model, str) and model in inception.ARCHS:
        images = probe_images(torch.zeros(1, channels, height, width))
        inception.match_transform_input(pruned, load(folder.model), images)
    refresh_computed_weights(pruned)
    return Result(**versioned(result.as_dict()), model=pruned, path=folder.model, out=folder.path)
