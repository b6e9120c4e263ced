"""Files that are either whole or absent."""

import os
from pathlib import Path

_PARTIAL = ".prunery-{}.partial"


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write beside `path`, then rename, so that a kill or a full disk leaves the old file.

    Of several writers at once, all succeed and the last one's file stays.
    """
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / _PARTIAL.format(os.urandom(8).hex())
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """What killed writers left. Only for a folder that nobody else is writing to."""
    for path in folder.glob(_PARTIAL.format("*")):
        path.unlink()
