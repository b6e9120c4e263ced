"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: str | os.PathLike[str]) -> Path:
    """`text` with `~` expanded. A `~name` that is no user's stays as it is, as in a shell."""
    return Path(os.path.expanduser(text))  # Path.expanduser raises for such a name.
