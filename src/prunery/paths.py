"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: str | os.PathLike[str]) -> Path:
    """`text` with `~` expanded. A `~name` that is no user's stays as it is, as in a shell."""
    expanded = os.path.expanduser(text)  # Path.expanduser raises for such a name.
    path = Path(expanded)
    # Path drops the dot of ./~, and a second call would then take it for the home folder.
    return path.absolute() if str(path)[0] == "~" != expanded[0] else path
