"""The errors and warnings that prunery addresses to its user."""

import difflib
from collections.abc import Iterable


class PruneryError(ValueError):
    """Something that the user can put right. The command line prints it and exits with 2."""


class ModelFileError(PruneryError):
    """A model file that is malformed or past a limit."""


class UnsupportedModelError(PruneryError):
    """A model that does something the graph cannot express."""


class RunBusyError(PruneryError):
    """A run folder that another process is writing."""


class RunFailedError(PruneryError):
    """A run that finished with no model to deliver. The command line exits with 1."""


class PruneryWarning(UserWarning):
    """The work goes on, but its result is probably not what the user wants."""


def is_out_of_memory(error: Exception) -> bool:
    """Of torch's allocators and libraries, only CUDA's own has an exception type for it."""
    text = f"{type(error).__name__} {error}" if isinstance(error, RuntimeError) else ""
    signs = "OutOfMemory", "out of memory", "allocate memory", "enough memory", "ALLOC_FAILED"
    return isinstance(error, MemoryError) or any(sign in text for sign in (*signs, "bad_alloc"))


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown name; empty if nothing is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def name_some(names: Iterable[object], most: int = 5) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
