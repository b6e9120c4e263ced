"""Image folders, with or without splits."""

import os
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from rich.progress import track

from prunery.data.split import CHUNK, Source, Split
from prunery.errors import PruneryError, name_some, suggestion
from prunery.images.decode import SUFFIXES, decode
from prunery.images.preprocess import ImageShape, fit
from prunery.terminal import messages

PHOTO_SIZE = 224
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_UNREADABLE_PHOTOS = {".heic", ".heif", ".dng", ".cr2", ".nef"}

Listing = dict[str, list[str]]


def folder_source(
    root: Path, channels: int | None, size: tuple[int, int] | None, *, check: bool = True
) -> Source:
    """With `check`, every image is decoded once, so that a bad one is named before training."""
    listings = {part: _list_classes(folder) for part, folder in _split_folders(root).items()}
    known = listings.get("train") or next(iter(listings.values()))
    classes = tuple(known)
    for part, listing in listings.items():
        if unknown := [name for name in listing if name not in known]:
            raise PruneryError(
                f"The {part} split of {root} has classes that the training split lacks: "
                f"{name_some(unknown)}.{suggestion(unknown[0], classes)}"
            )
    everything = [file for each in listings.values() for files in each.values() for file in files]
    sizes = _decoded_sizes(everything) if check or size is None else set()
    if size is None:
        uniform = len(sizes) == 1 and max(*next(iter(sizes))) <= PHOTO_SIZE
        size = sizes.pop() if uniform else (PHOTO_SIZE, PHOTO_SIZE)
    shape = (channels or 3, *size)
    splits = {part: _split(root, listing, classes, shape) for part, listing in listings.items()}
    train = splits.get("train") or Split.whole(torch.empty(0, *shape, dtype=torch.uint8), [])
    # As with ImageNet, a lone held-out folder is the one to report on, whatever its name.
    test = splits.get("test") or splits.pop("val", None)
    return Source(train, splits.get("val"), test, classes, shape)


def _visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name != "__MACOSX")


def _split_folders(root: Path) -> dict[str, Path]:
    folders = [path for path in _visible(root) if path.is_dir()]
    found: dict[str, Path] = {}
    for folder in folders:
        part = _SPLITS.get(folder.name.lower())
        # A class may be called "train" too; a split is a folder of folders.
        if part and any(path.is_dir() for path in _visible(folder)):
            if part in found:
                raise PruneryError(f"{found[part]} and {folder} are the same split. Keep one.")
            found[part] = folder
    flat = [f for f in folders if f.name.lower() in _SPLITS and f not in found.values()]
    if flat and (found or flat == folders):
        raise PruneryError(f"{flat[0]} has no class folders. Sort its images, or move it away.")
    return found or {"train": root}


def _list_classes(folder: Path) -> Listing:
    # macOS decomposes accents in names; the same class must match across splits and machines.
    listing = {
        unicodedata.normalize("NFC", path.name): list(_image_files(path))
        for path in _visible(folder)
        if path.is_dir()
    }
    if not any(listing.values()):
        raise PruneryError(f"{folder} has no images in class folders, such as cat/1.jpg.")
    return dict(sorted(listing.items()))


def _image_files(folder: Path) -> Iterator[str]:
    for path in _visible(folder):
        if path.suffix.lower() in SUFFIXES and not path.is_dir():
            yield str(path)
        elif path.suffix.lower() in _UNREADABLE_PHOTOS:
            raise PruneryError(f"Pillow cannot read {path}. Convert it to JPEG or PNG.")
        elif path.is_dir():
            yield from _image_files(path)


def _decoded_sizes(files: list[str]) -> set[tuple[int, int]]:
    def size_or_fault(file: str) -> tuple[int, int] | str:
        try:
            width, height = decode(file).size
        except PruneryError as error:
            return str(error)
        return height, width

    found: set[tuple[int, int] | str] = set()
    starts = range(0, len(files), CHUNK)
    quiet = not messages.is_terminal
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in track(starts, "Checking images", console=messages, disable=quiet):
            found.update(pool.map(size_or_fault, files[start : start + CHUNK]))
    if faults := sorted(each for each in found if isinstance(each, str)):
        more = f" So it is with {len(faults) - 5} more." if len(faults) > 5 else ""
        raise PruneryError(f"{' '.join(faults[:5])}{more} Remove or replace, then run again.")
    return {each for each in found if not isinstance(each, str)}


def _split(root: Path, listing: Listing, classes: tuple[str, ...], shape: ImageShape) -> Split:
    files = [os.path.relpath(file, root) for each in listing.values() for file in each]
    labels = np.repeat([classes.index(name) for name in listing], [*map(len, listing.values())])

    def read(rows: list[int]) -> torch.Tensor:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pictures = pool.map(lambda row: fit(root / files[row], shape), rows)
            return torch.from_numpy(np.stack(list(pictures)))

    return Split.whole(read, labels, files)
