"""Files that are either whole or absent."""

import os
import time
from contextlib import suppress
from pathlib import Path

_PARTIAL = ".prunery-{}.partial"
# In seconds: about two and a half in all.
_WAITS = [0.01 * 2**n for n in range(8)]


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
        rename(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> Path:
    """Replaces `target`. Windows refuses for as long as a reader or a scanner holds either file."""
    for seconds in _WAITS:
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(seconds)
    return source.replace(target)


def remove_partial_files(folder: Path) -> None:
    """What killed writers left. Only for a folder that nobody else is writing to."""
    for path in folder.glob(_PARTIAL.format("*")):
        path.unlink()
