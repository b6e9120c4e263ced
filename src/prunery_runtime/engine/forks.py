"""Keeping a fork from landing in the middle of another thread's compiling."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_building = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_building.acquire,
        after_in_parent=_building.release,
        after_in_child=_building.release,
    )


@contextmanager
def no_fork() -> Iterator[None]:
    """A fork waits for this to end. llvmlite, `cached_property` and imports each take a lock, which
    a child would inherit held by a thread that it does not have."""
    with _building:
        yield
