"""Paths as users type them."""

import os
from pathlib import Path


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
