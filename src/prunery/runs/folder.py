"""The files of one run."""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from prunery.runs.result import Result, unpublished
from prunery.runs.review import Review
from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.paths import MODEL_NAME, user_path

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.config = self.path / "config.yaml"
        self.identity = self.path / "run.json"
        self.split = self.path / "split.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint.pt"
        self.goal = self.path / "goal.json"
        self.stages = self.path / "stages"
        self.weights = self.path / "weights.safetensors"
        self.model = self.path / MODEL_NAME
        self.dense_model = self.path / "dense.prunery"
        self.changes = self.path / "changes.json"
        self.review = self.path / "review.json"
        self.report = self.path / "report.html"
        self.result = self.path / "result.json"

    @property
    def finished(self) -> bool:
        """`result.json` is written last, so it stands for all the rest."""
        return self.result.is_file()

    @property
    def holds_run(self) -> bool:
        return self.identity.exists() or (self.finished and self.model.exists())

    @property
    def holds_training(self) -> bool:
        """Whether anything would be lost if another run took the folder."""
        kept = self.checkpoint, self.metrics, self.weights, self.model, self.result
        return any(path.exists() for path in (*kept, *self.stages.glob("*.safetensors")))

    @property
    def cure_for_record(self) -> str:
        return (
            "Only run.json says which data and weights the run had. Put it back from a copy, or "
            f"choose another --out; --weights takes any file in {self.stages}."
        )

    def stage_weights(self, stage: str) -> Path:
        return self.stages / f"{stage}.safetensors"

    def stage_model(self, stage: str) -> Path:
        return self.stages / f"{stage}.prunery"

    def read_result(self) -> Result:
        if not self.finished:
            raise PruneryError(
                f"{self.path} is not a finished run: it has no result.json. "
                "If its run was stopped, give the same command again to finish it."
            )
        cure = "Delete it and give the run's command again, which measures the model afresh."
        stored = unpublished(read_versioned(self.result, cure=cure))
        if not stored.keys() >= set(Result.required()):
            raise damaged(self.result, cure)
        return Result.from_dict(stored)

    def read_changes(self) -> list[dict[str, Any]] | None:
        """None if the file is lost or damaged, or the run had no dense model to differ from."""
        with suppress(PruneryError, FileNotFoundError):
            changes = read_versioned(self.changes, "changes", cure="")["changes"]
            if isinstance(changes, list):
                return changes
        return None

    def read_review(self) -> Review | None:
        """None if the file is lost or damaged, or the run made none."""
        with suppress(PruneryError, FileNotFoundError):
            stored = read_versioned(self.review, cure="")
            if all(isinstance(stored.get(key), list) for key in Review.__annotations__):
                return cast(Review, stored)
        return None

    def read_config(self) -> str:
        return self.config.read_text("utf-8", "replace") if self.config.exists() else ""

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        epochs = []
        for line in filter(bytes.strip, lines):
            try:
                epoch = json.loads(line)
                epochs.append({"stage": epoch["stage"]} | epoch)
            except (ValueError, KeyError, TypeError):
                message = f"{self.metrics} is damaged. The epochs that can be read are used."
                warnings.warn(message, PruneryWarning, stacklevel=2)
                break
        return epochs

    def write_metrics(self, epochs: list[dict[str, Any]]) -> None:
        write_atomically(self.metrics, "".join(json.dumps(epoch) + "\n" for epoch in epochs))


def versioned(content: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **content}


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(versioned(content), indent=1))


def damaged(path: Path, cure: str) -> PruneryError:
    return PruneryError(f"{path} is damaged, or was not written by prunery. {cure}")


def read_versioned(path: Path, *required: str, cure: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise damaged(path, cure) from None
    if newer:
        raise PruneryError(f"{path} was written by a newer prunery. Upgrade to open it.")
    if not content.keys() >= set(required):
        raise damaged(path, cure)
    return content


def runs_under(root: Path) -> list[RunFolder]:
    """A finished run that has lost its run.json is among them."""
    found = {path.parent for name in ("run.json", "result.json") for path in root.rglob(name)}
    return [folder for folder in map(RunFolder, sorted(found)) if folder.holds_run]


def check_report_folder(out: Path) -> None:
    """Refuse a folder in which a report would overwrite anything but an earlier report."""
    folder = RunFolder(out)
    if folder.holds_run:
        raise PruneryError(
            f"{out} holds a run, whose own report would be lost. Choose another --out."
        )
    ours = (out / "refused.csv").exists() or (
        folder.report.is_file() and b"prunery" in folder.report.read_bytes()
    )
    for name in () if ours else ("report.html", "report.md", "report.tex", "cells.csv"):
        if (out / name).exists():
            raise PruneryError(f"The report would overwrite {out / name}. Choose another --out.")
