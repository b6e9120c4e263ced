"""Finding the model file in a run folder."""

import json
from pathlib import Path

from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import user_path

MODEL_NAME = "model.prunery"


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
