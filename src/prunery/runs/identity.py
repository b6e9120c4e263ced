"""Which run a request means."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from prunery.runs.folder import RunFolder
from prunery.runs.record import Record, names_given
from prunery.runs.settings.run import RunSettings
from prunery.terminal import say
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import user_path

S = TypeVar("S", bound=RunSettings)


def with_absolute_paths(request: S) -> S:
    """So that config.yaml repeats the run from any folder."""
    paths = {name: user_path(path) for name in request.paths if (path := getattr(request, name))}
    return request.fixing(**{n: str(path.resolve()) for n, path in paths.items() if path.exists()})


def run_name(request: RunSettings, *also: object) -> str:
    """A readable name, with a hash of what was given and of `also`. No default has a part in it."""
    values = {name: getattr(request, name) for name in names_given(request)}
    text = json.dumps([request.command, values, also], sort_keys=True)
    words = [
        "arch" in values and request.model_name,
        Path(values.get("dataset", "")).stem,
        request.name if request.chosen_by in values and request.name != "none" else request.command,
        *(values.get(name) for name in ("goal", "sparsity", "keep")),
    ]
    readable = re.sub(r"[^\w.]+", "-", "-".join(str(word) for word in words if word))
    return f"{readable[:80].strip('-.')}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def as_recorded(request: S, folder: RunFolder) -> S:
    """If the request repeats the folder's run, what it leaves to the defaults stays as it was."""
    # Whatever is wrong with the folder, or differs from it, is named when it is claimed.
    with suppress(PruneryError, OSError):
        record = Record.read(folder)
        recorded = record.recorded_request(folder, request)
        was, now = recorded.binding(), request.fixing(seed=request.seed or record.seed).binding()
        leaves_out = set(record.given or ()) - request.given.keys()
        changes = [name for name in now if request.has(name) and now[name] != was[name]]
        if folder.holds_training and not leaves_out and not changes:
            if record.given is None:
                say(f"Settings that were not given are taken from {folder.config}.")
            left = [name for name in was if recorded.has(name) and not request.has(name)]
            return request.fixing(**{name: recorded.fixed[name] for name in left})
    return request
