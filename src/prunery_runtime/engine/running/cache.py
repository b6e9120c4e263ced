"""Keeping what an engine has compiled, so that the next process starts at once.

An entry holds machine code, so it is only read from a folder that is the user's alone. Whatever is
wrong with the cache, the engine compiles afresh.
"""

import hashlib
import os
import pickle
import sys
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

import prunery_runtime
from prunery_runtime.atomic import write_atomically

_MOST_BYTES, _MOST_BYTES_FOR_ONE = 512 << 20, 128 << 20
# Old entries are deleted by this name. Plain `.engine` is also TensorRT's.
_SUFFIX, _CHECK_BYTES = ".prunery-engine", 4
_OTHERS_MAY_WRITE = 0o022


def entry_for(model: Path, *settings: object) -> Path | None:
    """Where the code for this file's content belongs, unless it is not to be kept."""
    with suppress(OSError, RuntimeError):
        if (
            (folder := _folder())
            and model.is_file()
            and model.stat().st_size <= _MOST_BYTES_FOR_ONE
        ):
            with model.open("rb") as file:
                key = hashlib.file_digest(file, "sha256")
            key.update(_version() + repr(settings).encode())
            return folder / f"{key.hexdigest()[:40]}{_SUFFIX}"
    return None


def fetch(entry: Path) -> Any:
    """What was kept there, or None."""
    with suppress(OSError), entry.open("rb") as file:
        # Whoever can write to a folder above may have swapped ours since it was checked.
        if not _is_own(os.fstat(file.fileno())):
            return None
        content = memoryview(file.read())
        if len(content) > _CHECK_BYTES and content[:_CHECK_BYTES] == _check(content[_CHECK_BYTES:]):
            with suppress(OSError):
                os.utime(entry)
            return pickle.loads(content[_CHECK_BYTES:])
    return None


def keep(entry: Path, compiled: object, size: int) -> None:
    """The entries that were used longest ago make room."""
    if size > _MOST_BYTES_FOR_ONE:
        return
    with suppress(OSError, MemoryError):
        content = pickle.dumps(compiled, pickle.HIGHEST_PROTOCOL)
        write_atomically(entry, _check(content) + content)
        total, states = 0, {path: path.stat() for path in entry.parent.glob(f"*{_SUFFIX}")}
        for path in sorted(states, key=lambda each: -states[each].st_mtime):
            total += states[path].st_size
            if total > _MOST_BYTES:
                path.unlink()


def _folder() -> Path | None:
    given = os.environ.get("PRUNERY_CACHE")
    if given == "":
        return None
    root = given or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "prunery")
    folder = Path(root, "engine").expanduser()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    state = folder.stat()
    shared = os.name == "posix" and state.st_mode & _OTHERS_MAY_WRITE
    return folder if _is_own(state) and not shared else None


def _is_own(state: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or state.st_uid == os.geteuid()


@cache
def _version() -> bytes:
    """With the source itself, which may change under one version number."""
    versions = prunery_runtime.__version__, llvmlite.__version__, np.__version__, sys.version
    digest = hashlib.sha256(repr(versions).encode())
    for source in sorted(Path(prunery_runtime.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def _check(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECK_BYTES)
