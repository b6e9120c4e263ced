import errno
import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from prunery_runtime import atomic


@pytest.mark.parametrize(("refusals", "kept"), [(3, "new"), (100, "old")])
def test_a_file_that_windows_holds_is_replaced_once_it_is_free(monkeypatch, refusals, kept):
    replace, held = os.replace, iter(range(refusals, 0, -1))

    def as_on_windows(source, target):
        if next(held, 0):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(atomic.time, "sleep", lambda _: None)
    Path("a").write_text("old")
    with pytest.raises(PermissionError, match="'a'") if kept == "old" else nullcontext():
        atomic.write_atomically(Path("a"), "new")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a": kept}
