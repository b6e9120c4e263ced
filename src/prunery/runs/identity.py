"""Which run a command means, in this release and in earlier ones."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from prunery.runs.folder import RunFolder
from prunery.runs.record import Record, names_given
from prunery.runs.settings import first_release
from prunery.runs.settings.run import RunSettings
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import user_path

S = TypeVar("S", bound=RunSettings)


def run_name(settings: RunSettings, *also: object) -> str:
    """A readable name, with a hash of the settings, their input paths and `also`.

    A setting that the first release lacked counts only away from its default.
    """
    first, values = first_release.NAMES[settings.command], settings.binding()
    for name in values.keys() - first:
        if _goes_without_saying(settings, name):
            del values[name]
    for name in first - values.keys():
        values[name] = settings.given.get(name, first_release.UNUSED[name])
    paths = [getattr(settings, name) for name in settings.paths]
    digest = hashlib.sha256(json.dumps([values, paths, also], sort_keys=True).encode()).hexdigest()
    method = [values.get(name) for name in ("recipe", "prune", "sparsity", "keep")]
    words = [
        settings.model_name,
        Path(settings.dataset).stem,
        *(m for m in method if m and m != "none"),
    ]
    return re.sub(r"[^\w.]+", "-", "-".join(map(str, words)))[:80].strip("-.") + "-" + digest[:8]


def _goes_without_saying(settings: RunSettings, name: str) -> bool:
    """Defaults follow what was given, so a given optimiser or goal can pass for its own default."""
    value = getattr(settings, name)
    if value != settings.default_of(name):
        return False
    others = {each: given for each, given in settings.given.items() if each != name}
    return name not in settings.given or value == getattr(settings.resolve(others), name)


def readings(settings: S) -> list[S]:
    """What the command means today, and what it meant under each set of former defaults."""
    former = [settings.resolve(settings.given, each) for each in settings.former_defaults()]
    return [_with_absolute_paths(each) for each in (settings, *former)]


def find_run(settings: S, path_for: Callable[[S], str | Path]) -> tuple[RunFolder, S]:
    """The folder that this command began and the settings recorded there, or else today's."""
    meant = readings(settings)
    for reading in meant:
        folder = RunFolder(path_for(reading))
        if recorded := as_recorded(folder, meant[0], reading):
            return folder, recorded
    return RunFolder(path_for(meant[0])), meant[0]


def as_recorded(folder: RunFolder, today: S, reading: S) -> S | None:
    """The settings of the folder's run, if the same command began it."""
    # Whatever is wrong with the folder is named when it is claimed.
    with suppress(PruneryError, OSError):
        record = Record.read(folder)
        was = record.recorded_settings(folder, today)
        if record.given == names_given(today):
            # What the user left to the defaults stays as it was then.
            left = was.binding().keys() - today.given.keys() - {"seed"}
            reading = replace(today, **{name: getattr(was, name) for name in left})
        elif record.given is not None:
            return None
        if replace(reading, seed=reading.seed or was.seed).binding() == was.binding():
            return replace(reading, recorded=True) if folder.holds_training else None
    return None


def _with_absolute_paths(settings: S) -> S:
    """So that config.yaml repeats the run from any folder."""
    paths: dict[str, Any] = {}
    for name in settings.paths:
        value = getattr(settings, name)
        if value and user_path(value).exists():
            paths[name] = str(user_path(value).resolve())
    return replace(settings, **paths)
