"""The main job, from Python."""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from prunery.errors import PruneryError
from prunery.jobs.inputs import Given
from prunery.jobs.prune import run_prune
from prunery.models.build import build_model
from prunery.models.weights import read_state
from prunery.settings.prune import PruneSettings
from prunery.settings.yaml_file import read_yaml


class Result(SimpleNamespace):
    """The fields of result.json, with `model` (the module, zeros in place), `path` and `out`."""

    def __repr__(self) -> str:
        return f"Result({self.test_accuracy:.2f}% at {self.sparsity:.2%} sparsity, {self.path})"


def prune(
    model: nn.Module | str,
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
    settings of `prunery prune`. Under torchrun, only the first rank gets a result.
    """
    if not isinstance(model, nn.Module | str):
        raise PruneryError(
            f"The model must be an nn.Module or a name, not a {type(model).__name__}."
        )
    values = read_yaml(Path(settings.pop("config"))) if "config" in settings else {}
    module = model if isinstance(model, nn.Module) else None
    if module is None:
        values["arch"] = model
    else:
        values = {"arch": type(module).__name__, "dense_epochs": 0} | values
    values["dataset"] = data if isinstance(data, str | Path) else type(data).__name__
    values |= settings | ({} if sparsity is None else {"sparsity": sparsity})
    parsed = PruneSettings.parse(values)
    parts = {"train": data, "val": val, "test": test}
    folder = run_prune(
        parsed, out, Given(module, {k: v for k, v in parts.items() if v is not None})
    )
    if folder is None:
        return None
    result = folder.read_result()
    if module is None:
        module = build_model(
            parsed.arch,
            len(result["classes"]),
            result["input_shape"],
            imagenet_stem=parsed.pretrained,
            small_stem=parsed.small_stem,
        )
    pruned = copy.deepcopy(module).eval()
    pruned.load_state_dict(read_state(folder.weights))
    return Result(**result, model=pruned, path=folder.model, out=folder.path)
