"""Which of a dataset's folders are its splits, and which its classes."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from prunery.data.known_layouts import annotated
from prunery.data.names import SPLIT_WORDS, class_name, part_named, words
from prunery.data.tree import Listing, Tree
from prunery_runtime.errors import PruneryError, name_some

_PLAIN_SPLITS = {"train", "val", "valid", "validation", "test"}
_MASKS = {"mask", "masks"}
_NO_CLASS = {
    *"images image imgs img photos pictures data part masks jpg jpeg png".split(),
    *"unknown unlabeled unlabelled".split(),
}


def _names_no_class(folder: Path) -> bool:
    return bool(part_named(folder.name) or _NO_CLASS.intersection(words(folder.name)))


def may_be_classes(folders: list[Path]) -> bool:
    """cat_images and dog_images may be, but not images and masks, or scans_part_1 and _part_2."""
    subjects = {frozenset(words(f.name)) - _NO_CLASS for f in folders if not part_named(f.name)}
    plain = all(map(_names_no_class, folders))
    return len(folders) > 1 and (not plain or len(subjects - {frozenset()}) > 1)


def unwrapped(tree: Tree, folder: Path, known: Collection[str]) -> Path:
    """Go down through lone folders, as archives unpack, but not into a class or a split."""
    while len(inner := tree.image_folders(folder)) == 1:
        (lone,) = inner
        is_split = lone.name.lower() in _PLAIN_SPLITS and not part_named(folder.name)
        if is_split or class_name(lone.name) in known or not tree.image_folders(lone):
            break
        tree.leave_out(tree[folder].images, "as they are in no class folder")
        folder = lone
    return folder


def unlabelled_listings(tree: Tree, root: Path, known: Collection[str]) -> dict[str, Listing]:
    """Loose images: in `root`, in a lone folder such as images, or in a folder for each split.

    Empty for any other layout. Their one class has no name.
    """
    folders = tree.image_folders(root)
    parts = {part_named(folder.name) or "": folder for folder in folders}
    if any(tree.image_folders(f) or class_name(f.name) in known for f in folders):
        return {}
    if bool(folders) == bool(tree[root].images):
        return {}
    if len(folders) < 2 and all(map(_names_no_class, folders)):
        parts = {"train": folders[0] if folders else root}
    elif len(parts) < len(folders) or "" in parts or "train" not in parts:
        return {}
    return {part: {"": tree.images([f], deep=False)[f]} for part, f in parts.items()}


def folder_listings(tree: Tree, root: Path, known: Collection[str]) -> dict[str, Listing]:
    """`known` has the model's classes, where there is a model."""
    splits = _split_folders(tree, root, known)
    if not splits:
        return _splits_within_classes(tree, root) or {"train": _classes(tree, root, known)}
    tree.leave_out(tree[root].images, "as they are in no split's folder")
    listings: dict[str, Listing] = {}
    for part, folder in sorted(splits.items(), key=lambda pair: pair[0] != "train"):
        names = listings.get("train", known)
        folder = unwrapped(tree, folder, names)
        lone, *more = tree.image_folders(folder)
        if listings and not more and _names_no_class(lone) and class_name(lone.name) not in names:
            table = folder / f"{folder.name}_annotations.txt"
            if table.is_file() and (listing := annotated(tree, table, lone)):
                listings[part] = listing
            else:
                tree.leave_out([lone], "as its images have no labels")
        else:
            listings[part] = _classes(tree, folder, names)
    return listings


def _splits_within_classes(tree: Tree, root: Path) -> dict[str, Listing]:
    """As in cat/train and cat/test. Empty unless every class is so divided, and only so."""
    classes = tree.image_folders(root)
    inner = [folder for each in classes for folder in tree.image_folders(each)]
    parts = {folder: part_named(folder.name) or "" for folder in inner}
    trained = {folder.parent for folder, part in parts.items() if part == "train"}
    loose = any(tree[each].images for each in (root, *classes))
    if loose or "" in parts.values() or len(trained) < max(2, len(classes)):
        return {}
    listings: dict[str, Listing] = {}
    for folder, files in tree.images(inner).items():
        listing = listings.setdefault(parts[folder], {})
        listing.setdefault(class_name(folder.parent.name), []).extend(files)
    return {part: dict(sorted(listing.items())) for part, listing in listings.items()}


def _split_folders(tree: Tree, root: Path, known: Collection[str]) -> dict[str, Path]:
    """Empty if the folders are classes, of which one may well be called train."""
    folders = tree.image_folders(root)
    inner = {f: {class_name(each.name) for each in tree.image_folders(f)} for f in folders}
    named = {f: part for f in folders if (part := part_named(f.name))}
    if not named or (known and all(class_name(f.name) in known for f in folders)):
        return {}
    nested = [f for f in named if inner[f]]
    others = [f for f in folders if f not in named]
    plain = [f for f in nested if f.name.lower() in _PLAIN_SPLITS]
    if not nested:
        if not others and (len(set(named.values())) > 1 or folders[0].name.lower() in SPLIT_WORDS):
            raise PruneryError(
                f"{folders[0]} has no class folders, and no table beside it labels its images. "
                "Sort them into a folder for each class, or list them in a CSV of image and label."
            )
        return {}
    classes_of = {f: {p.name for p in _class_folders(tree, f)} for f in nested}
    agree = any(
        named[a] != named[b] and classes_of[a] & classes_of[b] for a in nested for b in nested
    )
    if not agree:
        # A split has several class folders and no loose images, and few other folders beside it.
        like_split = any(len(classes_of[f]) > 1 and not tree[f].images for f in plain or nested)
        unexplained = [f for f in others if not _names_no_class(f)]
        if unexplained and (len(unexplained) > 1 or not like_split or not plain):
            tree.notes += [f"{tree.name(f)} is read as a class, not as a split." for f in plain]
            return {}
        if not plain and len(nested) > len({named[f] for f in nested}):
            return {}
    found: dict[str, Path] = {}
    for folder in [*plain, *(f for f in nested if named[f] not in {named[p] for p in plain})]:
        if found.setdefault(named[folder], folder) != folder:
            raise PruneryError(f"{found[named[folder]]} and {folder} are the same split. Keep one.")
    unlabelled = [f for f in named if not inner[f]]
    if "train" not in found and (flat := [f for f in unlabelled if named[f] == "train"]):
        raise PruneryError(f"{flat[0]} has no class folders. Sort its images, or move it away.")
    tree.leave_out(unlabelled, "as there are no class folders in it to give labels")
    tree.leave_out(
        [f for f in folders if f not in unlabelled and f not in found.values()],
        f"as the classes are in {name_some(f.name for f in found.values())}",
    )
    return found


def _class_folders(tree: Tree, split: Path) -> list[Path]:
    """Those below any wrappers; a lone class with subfolders gives both levels."""
    inner = tree.image_folders(split)
    return inner + _class_folders(tree, inner[0]) if len(inner) == 1 else inner


def _classes(tree: Tree, folder: Path, known: Collection[str]) -> Listing:
    folders = tree[folder].folders
    if not tree.image_folders(folder):
        loose = " Loose images need a CSV of image and label." if tree[folder].images else ""
        tree.images(folders)
        raise PruneryError(
            f"{folder} has no images in class folders, such as cat/1.jpg.{loose} "
            f"{' '.join(tree.notes)}".strip()
        )
    folders = [f for f in folders if not _holds_runs(tree, f)]
    masks = _mask_folders(tree, folders)
    tree.leave_out([*masks.values()], "as they hold masks and not pictures")
    listing: Listing = {}
    for each, found in tree.images(folders).items():
        files = [file for file in found if not (masks and file.is_relative_to(masks[each]))]
        if files or not any(name[0] != "." for name in os.listdir(each)):
            listing.setdefault(class_name(each.name), []).extend(files)
        else:
            tree.leave_out([each], "as it holds no images")
    tree.leave_out(tree[folder].images, "as they are in no class folder")
    if empty := [name for name, files in listing.items() if not files]:
        tree.notes.append(
            f"These class folders are empty: {name_some(tree.name(folder / n) for n in empty)}."
        )
    below = {
        frozenset(f.name for f in tree.image_folders(each) if f != masks.get(each))
        for each in folders
    }
    if len(folders) > 1 and len(below) == 1 and len(inner := below.pop()) > 1:
        found_in = f"each has the folders {name_some(sorted(inner))}"
        # As fold1 and fold2, or 2023 and 2024.
        numbered = len({re.sub(r"\d+", "", name) for name in listing}) == 1
        if numbered and not listing.keys() <= {*known}:
            raise PruneryError(
                f"In {folder}, {name_some(listing)} may not be classes, since {found_in}. If they "
                "are, give them as --classes. If not, merge them, or call them train, val and test."
            )
        if not listing.keys() <= {*known}:
            tree.notes.append(f"The classes are {name_some(listing)}, though {found_in}.")
    return dict(sorted(listing.items()))


def _mask_folders(tree: Tree, classes: list[Path]) -> dict[Path, Path]:
    """By class. Empty unless every class has one, beside another folder."""
    masks = {c: f for c in classes for f in tree[c].folders if f.name.lower() in _MASKS}
    return masks if all(c in masks and len(tree[c].folders) > 1 for c in classes) else {}


def _holds_runs(tree: Tree, top: Path) -> bool:
    """Whether it is prunery's own output. A run locks its folder before it writes there."""
    marks = (".lock", "run.json", "sweep.json")
    marked = ((folder / mark).exists() for _, folder in tree.walk([top], []) for mark in marks)
    return not tree.has_images(top) and (top.name == "runs" or any(marked))
