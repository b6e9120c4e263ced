"""split.json: the images that a run, and the runs that it started from, had on each side."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from prunery.data.drawing import draw
from prunery.data.held_out import Splits
from prunery.data.history import PARTS, History
from prunery.data.selection import Source
from prunery.runs.folder import RunFolder, damaged, read_versioned, write_versioned
from prunery.runs.record import Record
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import user_path

_ENTRY = re.compile(r"([0-9a-f]{16}) ?(.*)", re.DOTALL)
# How many validation images the runs of earlier releases asked for.
_FORMER_VAL_WANTED = (0, 1000)


def write_split(folder: RunFolder, history: History) -> None:
    parts: dict[str, list[str]] = {part: [] for part in PARTS}
    for (image_hash, name), side in history.images.items():
        parts[PARTS[side]].append(f"{image_hash} {name}" if name else image_hash)
    write_versioned(folder.split, {"complete": history.complete, **parts})


def read_split(folder: RunFolder) -> History | None:
    path, cure = folder.split, "Put it back from a copy, or delete it."
    if not path.exists():
        return None
    stored = read_versioned(path, "complete", *PARTS, cure=cure)
    images = {}
    for side, part in enumerate(PARTS):
        for entry in stored[part] if isinstance(stored[part], list) else [None]:
            if not (found := _ENTRY.fullmatch(str(entry))):
                raise damaged(path, cure)
            images[found[1], found[2]] = side
    return History(images, stored["complete"] is True)


def run_of(model: str | Path) -> RunFolder | None:
    """The run that this is, or that wrote this model file or these weights."""
    path = user_path(model).resolve()
    for folder in map(RunFolder, [path, *path.parents[:2]]):
        own = path in vars(folder).values() or path.parent == folder.stages
        if own and folder.holds_run:
            return folder
    return None


def history_of(run: RunFolder, source: Callable[[], Source]) -> History | None:
    """None if the run has no record of its split, and `source` is not the dataset that it had."""
    if recorded := read_split(run):
        return recorded
    found = source()
    if splits := redraw_splits(run, replace(found, by_position=True)) or redraw_splits(run, found):
        start = History(complete=not Record.read(run).digests.get("weights"))
        return start.after(splits)
    return None


def redraw_splits(run: RunFolder, source: Source) -> Splits | None:
    """The run's splits, if its digest of them shows that they can be drawn from `source`."""
    try:
        record = Record.read(run)
        values = record.values(run)
    except PruneryError:
        return None
    orders = {tuple(values.get("classes") or ())}
    with suppress(PruneryError):
        orders.add(tuple(run.read_result().classes))
    for classes, wanted in product(orders, _FORMER_VAL_WANTED):
        with suppress(PruneryError):
            drawn = draw(
                source, classes, values.get("subset"), wanted, bool(values.get("val_from_test"))
            )
            if drawn.digest == record.digests.get("dataset"):
                return drawn.splits
    return None
