"""Image files, labelled by their folders or by a table."""

import os
import re
import unicodedata
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from rich.progress import track

from prunery.data.known_layouts import by_file_names, divided_by_lists
from prunery.data.label_tables import stated_labels, table_listings
from prunery.data.layout import folder_listings, may_be_classes, unlabelled_listings, unwrapped
from prunery.data.names import part_named
from prunery.data.photo_store import PhotoStore
from prunery.data.selection import CHUNK, Selection, Source, image_hash
from prunery.data.table_columns import NoLabelsError
from prunery.data.tree import Listing, Tree
from prunery.terminal import messages
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some, suggestion
from prunery_runtime.images.decode import decode
from prunery_runtime.images.preprocess import ImageShape, Preprocess

PHOTO_SIZE = 224


def folder_source(
    path: Path,
    channels: int | None,
    size: tuple[int, int] | None,
    preprocess: Preprocess,
    known: Collection[str],
    *,
    check: bool = True,
    needs_labels: bool = True,
    store: PhotoStore | None = None,
) -> Source:
    """With `check`, every image is decoded once, so that a bad one is named before training.
    A `store` keeps them then, and they are read from there."""
    tree = Tree(path if path.is_dir() else path.parent)
    listings = _listings(tree, path, known, needs_labels)
    classes = tuple(listings.get("train") or next(iter(listings.values())))
    _refuse_near_duplicates(classes, known)
    number = {name: n for n, name in enumerate(classes)}
    for part, listing in listings.items():
        if unknown := [name for name in listing if name not in number]:
            raise PruneryError(
                f"The {part} split of {path} has classes that the training split lacks: "
                f"{name_some(unknown)}.{suggestion(unknown[0], classes)}"
            )
    everything = [file for each in listings.values() for files in each.values() for file in files]
    sizes = _decoded_sizes(everything, store) if check or size is None else set()
    if size is None:
        uniform = len(sizes) == 1 and max(*next(iter(sizes))) <= PHOTO_SIZE
        size = sizes.pop() if uniform else (PHOTO_SIZE, PHOTO_SIZE)
    shape = (channels or 3, *size)
    splits = {
        part: _split(tree, each, number, shape, preprocess, check, store)
        for part, each in listings.items()
    }
    train = splits.get("train") or Selection.whole(np.empty((0, *shape), np.uint8), [])
    # As with ImageNet, a lone held-out folder is the one to report on, whatever its name.
    test = splits.get("test") or splits.pop("val", None)
    notes = tuple(tree.notes)
    for note in notes:
        warnings.warn(note, PruneryWarning, 1)
    if classes == ("",):
        return Source(train, splits.get("val"), test, (), shape, notes=notes, unlabelled=True)
    return Source(train, splits.get("val"), test, classes, shape, notes=notes)


def _listings(
    tree: Tree, path: Path, known: Collection[str], needs_labels: bool
) -> dict[str, Listing]:
    if not path.is_dir():
        # train.csv brings the val.csv and test.csv beside it.
        beside = tree[path.parent].tables if part_named(path.stem) == "train" else []
        held_out = [t for t in beside if part_named(t.stem) in ("val", "test")]
        return table_listings(tree, [path, *_labelling(tree, held_out)], known)
    root = unwrapped(tree, path, known)
    wrappers = [root, *root.parents][: len(root.parts) - len(path.parts) + 1]
    inner = [f for f in tree[root].folders if part_named(f.name) or not tree.has_images(f)]
    tables = _labelling(tree, [t for folder in (*wrappers, *inner) for t in tree[folder].tables])
    folders = tree.image_folders(root)
    split_into_classes = any(part_named(f.name) and len(tree.image_folders(f)) > 1 for f in folders)
    # Class folders come first: a table beside them is often about something else.
    beside_classes = split_into_classes or may_be_classes(folders)
    if tables and not beside_classes:
        try:
            return table_listings(tree, tables, known)
        except NoLabelsError as error:
            tree.notes.append(str(error))
    loose = unlabelled_listings(tree, root, known)
    if found := by_file_names(tree, loose, known) or ({} if needs_labels else loose):
        return found
    listings = folder_listings(tree, root, known)
    for table in tables if beside_classes else ():
        _require_agreement(tree, table, listings, known)
    if listings.keys() != {"train"}:
        return listings
    imageless = [f for each in wrappers for f in tree[each].folders if not tree.has_images(f)]
    return divided_by_lists(tree, listings["train"], [*wrappers, *imageless])


def _labelling(tree: Tree, tables: list[Path]) -> list[Path]:
    """Kaggle's sample submission has made-up labels, and a model's answers are no labels."""
    answers = [table for table in tables if _holds_answers(table)]
    tree.leave_out(answers, "as a model's answers (to take them for labels, give the file itself)")
    return [t for t in tables if t not in answers and "submission" not in t.name.lower()]


def _holds_answers(table: Path) -> bool:
    """By the header that `predict` and `eval` write, however a spreadsheet has saved it since."""
    with table.open("rb") as file:
        return bool(re.search(rb"\bprobability\W+sure\b", file.readline()))


def _require_agreement(
    tree: Tree, table: Path, listings: dict[str, Listing], known: Collection[str]
) -> None:
    """A table that gives one folder's images several labels shows that it may be no class."""
    if all(name in known for listing in listings.values() for name in listing):
        return
    labels = stated_labels(tree, table)
    for name, files in (entry for listing in listings.values() for entry in listing.items()):
        if len(found := {labels[file] for file in files if file in labels}) > 1:
            raise PruneryError(
                f"{table} gives the images in the folder {name} several labels "
                f"({name_some(sorted(found), 3)}). To use its labels, give it as the dataset. To "
                "use the folders' names, give them as --classes, or move the table away."
            )
    tree.notes.append(f"The labels are the folders' names, and {tree.name(table)} is not read.")


def _refuse_near_duplicates(classes: tuple[str, ...], known: Collection[str]) -> None:
    first: dict[str, str] = {}
    for name in classes:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(". ").split())
        # In a set of letters, a and A are two classes.
        similar = first.setdefault(plain if len(name) > 1 else f" {name}", name)
        if similar != name and not (similar in known and name in known):
            raise PruneryError(
                f"The dataset has the classes {similar!r} and {name!r}. Spell them alike if they "
                "are one. If they are two, name all the classes with --classes."
            )


def _decoded_sizes(files: list[Path], store: PhotoStore | None) -> set[tuple[int, int]]:
    whites: dict[int, Path] = {}

    def size_or_fault(file: Path) -> tuple[int, int] | str:
        try:
            picture = decode(file)
        except PruneryError as error:
            return str(error)
        if "white" in picture.info:
            whites.setdefault(picture.info["white"], file)
        if store:
            store.put(str(file), picture)
        return picture.height, picture.width

    found: set[tuple[int, int] | str] = set()
    starts = range(0, len(files), CHUNK)
    quiet = not messages.is_terminal
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in track(starts, "Checking images", console=messages, disable=quiet):
            found.update(pool.map(size_or_fault, files[start : start + CHUNK]))
            if store:
                store.report(max(0, len(files) - start - CHUNK))
    if faults := sorted(each for each in found if isinstance(each, str)):
        more = f" So it is with {len(faults) - 5} more." if len(faults) > 5 else ""
        raise PruneryError(f"{' '.join(faults[:5])}{more} Remove or replace, then run again.")
    if len(whites) > 1:
        scales = " and ".join(f"{file} up to {white}" for white, file in sorted(whites.items()))
        raise PruneryError(
            f"The images seem to be on different scales: {scales}. Save them with 8 or 16 bits."
        )
    return {each for each in found if not isinstance(each, str)}


def _split(
    tree: Tree,
    listing: Listing,
    number: dict[str, int],
    shape: ImageShape,
    preprocess: Preprocess,
    check: bool,
    store: PhotoStore | None,
) -> Selection:
    files = [str(file) for each in listing.values() for file in each]
    labels = np.repeat([number[name] for name in listing], [*map(len, listing.values())])

    def read(rows: list[int]) -> np.ndarray:
        if store:
            return store.read([files[row] for row in rows])
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pictures = pool.map(lambda row: preprocess.fit(files[row], shape), rows)
            return np.stack(list(pictures))

    names = [tree.name(file) for file in files]
    hashes = [*map(image_hash, files if check else map(os.fsencode, names))]
    return Selection.whole(read, labels, names, files.__getitem__, hashes)
