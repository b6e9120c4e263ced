"""What lies in a dataset's folders: each image once, and no clutter."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from prunery_runtime.errors import PruneryError, name_some
from prunery_runtime.images.decode import SUFFIXES

TABLE_SUFFIXES = (".csv", ".tsv")
_UNREADABLE_PHOTOS = {".heic", ".heif", ".dng", ".cr2", ".nef"}
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_NEVER_PICTURES = {".txt", ".md", ".json", ".xml", ".yaml", ".yml", ".db", ".ini", ".py", ".xmp"}

# The files of each class.
Listing = dict[str, list[Path]]


def read_text(path: Path) -> str:
    """For every table and list. Spreadsheets put a byte order mark first."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        form = "CSV UTF-8" if path.suffix.lower() in TABLE_SUFFIXES else "UTF-8"
        raise PruneryError(f"{path} is not UTF-8 text. Save it as {form}.") from None


@dataclass
class Contents:
    folders: list[Path] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    links: set[Path] = field(default_factory=set)


class Tree:
    """Reads each folder once. `notes` tells the user of whatever is left out.

    A locked folder, or a photo in a format that cannot be read, is an error, unless `faults` is
    there to take the cause, which has {} for the path.
    """

    def __init__(self, root: Path, faults: dict[Path, str] | None = None) -> None:
        self.root, self._faults = root, faults
        self.notes: list[str] = []
        self._read: dict[Path, Contents] = {}

    def __getitem__(self, folder: Path) -> Contents:
        if folder not in self._read:
            try:
                self._read[folder] = _contents(folder)
            except PermissionError:
                self._fail(folder, "There is no permission to read the folder {}.")
                self._read[folder] = Contents()
        return self._read[folder]

    def _fail(self, path: Path, cause: str) -> None:
        if self._faults is None:
            raise PruneryError(cause.format(path))
        self._faults[path] = cause

    def name(self, path: Path | str) -> str:
        return os.path.relpath(path, self.root)

    def leave_out(self, paths: Sequence[Path], why: str) -> None:
        if paths:
            self.notes.append(f"Left out, {why}: {name_some(map(self.name, paths), 3)}.")

    def walk(self, tops: Sequence[Path], repeats: list[Path]) -> Iterator[tuple[Path, Path]]:
        """Each folder once, with the top that it lies in. Links go last, so they are `repeats`."""
        above = {top.parent.resolve() for top in tops}
        seen = above.union(*(folder.parents for folder in above))
        queue = deque((top, top) for top in sorted(tops, key=Path.is_symlink))
        linked: deque[tuple[Path, Path]] = deque()
        while queue or linked:
            top, folder = (queue or linked).popleft()
            if (real := folder.resolve()) in seen:
                repeats.append(folder)
                continue
            seen.add(real)
            yield top, folder
            for inner in self[folder].folders:
                (linked if inner in self[folder].links else queue).append((top, inner))

    def has_images(self, top: Path) -> bool:
        return any(self[folder].images for _, folder in self.walk([top], []))

    def image_folders(self, folder: Path) -> list[Path]:
        return [inner for inner in self[folder].folders if self.has_images(inner)]

    def images(self, tops: Sequence[Path], *, deep: bool = True) -> dict[Path, list[Path]]:
        """The images in each of `tops`, in the order of their paths. If `deep`, at any depth."""
        repeats: list[Path] = []
        others: list[Path] = []
        found: dict[Path, dict[str, Path]] = {}
        links = []
        for top, folder in islice(self.walk(tops, repeats), None if deep else len(tops)):
            here, real, own = self[folder], folder.resolve(), found.setdefault(top, {})
            own |= {os.path.join(real, f.name): f for f in here.images if f not in here.links}
            links += [(own, file) for file in here.images if file in here.links]
            others += here.others
        for own, link in links:
            if own.setdefault(os.path.realpath(link), link) != link:
                repeats.append(link)
        for path in others:
            if path.suffix.lower() in _UNREADABLE_PHOTOS:
                self._fail(path, "Pillow cannot read {}. Convert it to JPEG or PNG.")
        others = [path for path in others if path not in (self._faults or ())]
        self.leave_out(repeats, "as links to what is counted already")
        self.leave_out(others, "as they lack the suffix of an image that prunery reads")
        return {top: sorted(own.values()) for top, own in found.items()}


def _contents(folder: Path) -> Contents:
    found = Contents()
    with os.scandir(folder) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS]
    for entry in sorted(visible, key=lambda entry: entry.name):
        path = folder / entry.name
        if entry.is_symlink():
            found.links.add(path)
        # `entry.is_dir` raises for a link to itself.
        if os.path.isdir(path) if path in found.links else entry.is_dir():
            found.folders.append(path)
        elif (suffix := path.suffix.lower()) in SUFFIXES:
            found.images.append(path)
        elif suffix in TABLE_SUFFIXES or entry.name == "metadata.jsonl":
            found.tables.append(path)
        elif suffix not in _NEVER_PICTURES:
            found.others.append(path)
    return found
