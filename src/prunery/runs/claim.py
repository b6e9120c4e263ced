"""Taking a run folder for one run: naming it, locking it, and refusing another run's."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from prunery.atomic import write_atomically
from prunery.errors import PruneryError, RunBusyError
from prunery.runs.folder import RunFolder, read_versioned, write_versioned
from prunery.settings.run import RunSettings
from prunery.settings.schema import flag
from prunery.settings.yaml_file import read_yaml


def run_name(settings: RunSettings, *also: object) -> str:
    """A readable name, with a hash of the settings, their input paths and `also`."""
    values = settings.binding()
    paths = [settings.dataset, settings.weights, settings.pretrained_weights]
    digest = hashlib.sha256(json.dumps([values, paths, also], sort_keys=True).encode()).hexdigest()
    method = [values.get(name) for name in ("recipe", "prune", "sparsity", "keep")]
    words = [settings.arch, Path(settings.dataset).stem, *(m for m in method if m and m != "none")]
    return re.sub(r"[^\w.]+", "-", "-".join(map(str, words)))[:80].strip("-.") + "-" + digest[:8]


def choose_seed(folder: RunFolder, asked: int) -> int:
    """The seed asked for, else the one that the folder's run recorded, else a new one."""
    if asked:
        return asked
    if folder.identity.is_file():
        return int(read_versioned(folder.identity)["seed"])
    return 1 + secrets.randbelow(2**31 - 1)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold an operating-system lock, which a killed process cannot leave behind."""
    if folder.exists() and not folder.is_dir():
        raise PruneryError(f"{folder} is a file. --out takes a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise RunBusyError(
            f"Another run is writing to {folder}. Wait for it to end, or choose another --out."
        ) from None
    with lock:
        yield


@contextmanager
def claimed(
    folder: RunFolder, command: str, settings: RunSettings, digests: Mapping[str, str | None]
) -> Iterator[None]:
    """Lock the folder and record the run in it, or check that it is the run recorded there."""
    if folder.path.is_dir() and not folder.identity.exists():
        _refuse_strangers_files(folder)
    with locked(folder.path):
        if folder.identity.exists():
            _refuse_other_run(folder, command, settings, digests)
        else:
            identity = {"command": command, "seed": settings.seed, "digests": dict(digests)}
            write_versioned(folder.identity, identity)
        if not folder.config.exists():
            write_atomically(folder.config, yaml.safe_dump(settings.as_dict(), sort_keys=False))
        yield


def _refuse_strangers_files(folder: RunFolder) -> None:
    for path in vars(folder).values():
        if path != folder.path and path.exists():
            raise PruneryError(
                f"{folder.path} is not a run folder, and a run would overwrite its {path.name}. "
                "Choose another --out."
            )


def _refuse_other_run(
    folder: RunFolder, command: str, settings: RunSettings, digests: Mapping[str, str | None]
) -> None:
    identity = read_versioned(folder.identity)
    if identity["command"] != command:
        raise PruneryError(
            f"{folder.path} holds a `{identity['command']}` run. Choose another --out."
        )
    recorded: dict[str, Any] = {"seed": identity["seed"]}
    if folder.config.exists():
        recorded = type(settings).parse(read_yaml(folder.config)).binding()
    now = settings.binding()
    differences = [
        f"{flag(name)} was {was}, now {now[name]}"
        for name, was in recorded.items()
        if was != now[name]
    ] or [
        f"{flag(name)} had other contents"
        for name, digest in digests.items()
        if identity["digests"].get(name) != digest
    ]
    if differences:
        raise PruneryError(
            f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
            "Repeat its settings to resume it, or choose another --out."
        )
