"""Splits that are kept as lists of names beside the class folders, as Food-101 has them."""

from collections.abc import Sequence
from pathlib import Path

from prunery.data.layout import part_named
from prunery.data.tree import Listing, Tree, class_name, read_lines
from prunery_runtime.errors import name_some
from prunery_runtime.images.decode import SUFFIXES


def divided_by_lists(tree: Tree, whole: Listing, folders: Sequence[Path]) -> dict[str, Listing]:
    """A line of train.txt or test.txt, in one of `folders`, ends in CLASS/NAME."""
    lists = [f for each in folders for f in sorted(each.glob("*.txt")) if part_named(f.stem)]
    names = {str(part_named(each.stem)): _names(each) for each in lists}
    listings = {
        part: {name: [f for f in files if _key(f) in own] for name, files in whole.items()}
        for part, own in names.items()
    }
    listed = [file for each in listings.values() for files in each.values() for file in files]
    used = {part for part, listing in listings.items() if any(listing.values())}
    said = name_some(map(tree.name, lists))
    if "train" not in used or len(used) < max(2, len(lists)) or len({*listed}) < len(listed):
        if lists:
            tree.notes.append(f"Not read, as they do not divide the images by CLASS/NAME: {said}.")
        return {"train": whole}
    tree.notes.append(f"The splits are those of {said}.")
    unlisted = {file for files in whole.values() for file in files}.difference(listed)
    tree.leave_out(sorted(unlisted), "as no list names them")
    return listings


def _names(path: Path) -> set[str]:
    return {_key(Path(line.strip().replace("\\", "/"))) for line in read_lines(path)}


def _key(path: Path) -> str:
    name = path.stem if path.suffix.lower() in SUFFIXES else path.name
    return class_name(f"{path.parent.name}/{name}")
