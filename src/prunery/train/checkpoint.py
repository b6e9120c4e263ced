"""The checkpoint that a run resumes from."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import PruneryError


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    # Through memory, because torch's own writer reports a full disk as a RuntimeError.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        # torch writes checksums, but does not read them.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
        return content | {"stage": content["stage"], "history": list(content["history"])}
    except Exception as error:  # Each way of being damaged has its own exception type.
        raise PruneryError(
            f"{path} is damaged ({type(error).__name__}). Delete it and run again: "
            "only the stage that was under way starts afresh."
        ) from None
