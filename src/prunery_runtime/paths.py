"""Paths as users type them, and the model that each names."""

import json
import os
from pathlib import Path

from prunery_runtime.errors import PruneryError

MODEL_NAME = "model.prunery"


def user_path(text: str | os.PathLike[str]) -> Path:
    """`text` with `~` expanded. A `~name` that is no user's stays as it is, as in a shell."""
    expanded = os.path.expanduser(text)  # Path.expanduser raises for such a name.
    path = Path(expanded)
    # Path drops the dot of ./~, and a second call would then take it for the home folder.
    return path.absolute() if str(path)[0] == "~" != expanded[0] else path


def is_onnx(model: object) -> bool:
    """Whether this `--arch` or MODEL names an ONNX file."""
    return str(model).lower().endswith(".onnx") and not os.path.isdir(user_path(str(model)))


def is_hugging_face(model: str | os.PathLike[str]) -> bool:
    """Whether this names a model on the Hub, or a folder that `save_pretrained` wrote."""
    return str(model).startswith("hf:") or (user_path(model) / "config.json").is_file()


def model_path(model: str | Path) -> Path:
    """The model file that a MODEL argument means: itself, or a run folder's."""
    path = user_path(model)
    if path.is_dir():
        path /= MODEL_NAME
    elif path.name != MODEL_NAME or not path.with_name("run.json").exists():
        return path
    if not path.exists():
        raise PruneryError(_why_absent(path))
    return path


def _why_absent(model: Path) -> str:
    folder = model.parent
    try:
        failure = json.loads((folder / "result.json").read_bytes()).get("failure")
    except FileNotFoundError:
        return (
            f"{folder} is not a finished run: it has no result.json. "
            "If its run was stopped, give the same command again to finish it."
        )
    except (ValueError, AttributeError):
        failure = None
    if failure:
        report = folder / "report.html"
        return f"{folder} has no model, because its run failed: {failure} See {report}."
    return f"{model} is lost. The run's own command builds it again."
