"""The files of one run."""

import json
from pathlib import Path
from typing import Any

from prunery.atomic import write_atomically
from prunery.errors import PruneryError

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.identity = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint.pt"
        self.weights = self.path / "weights.safetensors"
        self.model = self.path / "model.prunery"
        self.dense_model = self.path / "dense.prunery"
        self.changes = self.path / "changes.json"
        self.report = self.path / "report.html"
        self.result = self.path / "result.json"

    @property
    def finished(self) -> bool:
        """`result.json` is written last, so it stands for all the rest."""
        return self.result.is_file()

    def stage_weights(self, stage: str) -> Path:
        return self.path / "stages" / f"{stage}.safetensors"

    def read_result(self) -> dict[str, Any]:
        if not self.finished:
            raise PruneryError(
                f"{self.path} is not a finished run: it has no result.json. "
                "If its run was stopped, give the same command again to finish it."
            )
        return read_versioned(self.result)

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def write_metrics(self, epochs: list[dict[str, Any]]) -> None:
        write_atomically(self.metrics, "".join(json.dumps(epoch) + "\n" for epoch in epochs))


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1))


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise PruneryError(f"{path} is damaged, or was not written by prunery.") from None
    if newer:
        raise PruneryError(f"{path} was written by a newer prunery. Upgrade to open it.")
    return content


def model_path(model: str | Path) -> Path:
    """The model file that a MODEL argument means: itself, or a run folder's."""
    if not Path(model).is_dir():
        return Path(model)
    folder = RunFolder(model)
    if not folder.model.exists():
        folder.read_result()
    return folder.model
