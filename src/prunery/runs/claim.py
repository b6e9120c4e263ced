"""Taking a run folder for one run: locking it, and refusing another run's."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import yaml

from prunery.runs.folder import RunFolder
from prunery.runs.record import Record, other_settings
from prunery.runs.settings.run import RunSettings
from prunery.runs.settings.schema import flag
from prunery.runs.settings.yaml_file import read_yaml
from prunery_runtime.atomic import remove_partial_files, write_atomically
from prunery_runtime.errors import PruneryError, RunBusyError

# The default rates follow the batch size.
_CURES_OUT_OF_MEMORY = {"batch_size", "lr", "dense_lr"}


def choose_seed(folder: RunFolder, asked: int) -> int:
    """The seed asked for, else the one that the folder's run recorded, else a new one."""
    if asked:
        return asked
    if folder.identity.is_file():
        return Record.read(folder).seed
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
    folder: RunFolder, settings: RunSettings, digests: dict[str, str | None]
) -> Iterator[Callable[[], None]]:
    """Lock the folder and record the run in it, or check that it is the run recorded there.

    Gives a function that raises if the folder has since been deleted or moved.
    """
    if folder.path.is_dir() and not folder.identity.exists():
        _refuse_unrecorded_files(folder)
    with locked(folder.path):
        record = Record.of(settings, digests)
        earlier = Record.read(folder) if folder.identity.exists() else None
        if earlier and folder.holds_training:
            record = _continued(folder, earlier, record, settings)
        else:
            folder.goal.unlink(missing_ok=True)
            _write_record(folder, record)
        remove_partial_files(folder.path)
        remove_partial_files(folder.stages)
        lock = folder.path / ".lock"
        held = lock.stat()

        def check_in_place() -> None:
            if not (lock.exists() and os.path.samestat(held, lock.stat()) and folder.holds_run):
                raise PruneryError(
                    f"{folder.path} was deleted or moved while the run was writing to it. "
                    "Give the same command again, with the folder's new name if it has one."
                )

        try:
            yield check_in_place
        except Exception:
            # Whatever failed, a folder that is gone is the cause to name.
            check_in_place()
            raise
        else:
            check_in_place()
        finally:
            # A write can bring the folder back, with files that would pass for a stranger's.
            if folder.holds_training and not folder.identity.exists():
                _write_record(folder, record)


def _write_record(folder: RunFolder, record: Record) -> None:
    record.write(folder)
    notes = "".join(f"# {note}\n" for note in record.notes)
    write_atomically(folder.config, notes + yaml.safe_dump(record.settings, sort_keys=False))


def _refuse_unrecorded_files(folder: RunFolder) -> None:
    if folder.checkpoint.exists() and any(folder.stages.glob("*.safetensors")):
        raise PruneryError(f"{folder.identity} is lost. {folder.cure_for_record}")
    for path in vars(folder).values():
        if path != folder.path and path.exists():
            raise PruneryError(
                f"{folder.path} is not a run folder, and a run would overwrite its {path.name}. "
                "Choose another --out."
            )


def _continued(folder: RunFolder, record: Record, asked: Record, settings: RunSettings) -> Record:
    """The folder's record, if it is of the run that is asked for."""
    # Resolved, since a run may be older than some of its recipe's settings.
    was = record.recorded_request(folder, settings).resolve(settings.start).binding()
    now = settings.binding()
    changed = [name for name in was if was[name] != now[name]]
    cured = record.out_of_memory and not folder.finished and now["batch_size"] < was["batch_size"]
    differences = [
        f"{flag(name)} was {was[name]}, now {now[name]}"
        for name in changed
        if not (cured and name in _CURES_OUT_OF_MEMORY)
    ] or [
        f"{flag(name)} had other contents"
        for name, digest in asked.digests.items()
        if record.digests.get(name) != digest
    ]
    if differences:
        raise other_settings(folder, differences)
    if cured:
        # Finished stages are kept. The one under way counted its steps in the old batches.
        folder.checkpoint.unlink(missing_ok=True)
        if kept := ", ".join(path.stem for path in sorted(folder.stages.glob("*.safetensors"))):
            earlier = " ".join(f"{flag(name)} {was[name]}" for name in changed)
            record.notes.append(f"Kept from before memory ran out, with {earlier}: {kept}.")
        record.settings, record.given, record.out_of_memory = asked.settings, asked.given, False
    if cured or (record.settings and not _config_is_whole(folder, record)):
        _write_record(folder, record)
    return record


def _config_is_whole(folder: RunFolder, record: Record) -> bool:
    try:
        return read_yaml(folder.config).keys() >= set(record.settings or ())
    except PruneryError:
        return False
