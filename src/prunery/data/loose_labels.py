"""Labels of loose images, in the two forms that well-known datasets come in."""

import re
from collections.abc import Collection
from pathlib import Path

from prunery.data.tree import Listing, Tree, class_name, read_lines
from prunery_runtime.errors import name_some

_CLASS_AND_NUMBER = re.compile(r"([^\W\d][^.]*)[._-]\d+")


def by_file_names(
    tree: Tree, loose: dict[str, Listing], known: Collection[str]
) -> dict[str, Listing]:
    """As in Kaggle's cat.0.jpg and dog.0.jpg. Empty unless every training image is so named."""
    listings = {part: _named(listing[""]) for part, listing in loose.items()}
    if len(train := listings.get("train", {})) < 2:
        return {}
    # Without the dot, they may as well be cameras or places: IMG_1 and DSC_2.
    dotted = all("." in file.stem for files in train.values() for file in files)
    if not dotted and not train.keys() <= {*known}:
        tree.notes.append(
            f"The files' names begin with {name_some(train)}. If those are their classes, give "
            "them as --classes."
        )
        return {}
    tree.notes.append("The labels are the first words of the files' names.")
    unnamed = [loose[part][""][0].parent for part, listing in listings.items() if not listing]
    tree.leave_out(unnamed, "as its images have no labels")
    return {part: listing for part, listing in listings.items() if listing}


def _named(files: list[Path]) -> Listing:
    listing: Listing = {}
    for file in files:
        if not (parts := _CLASS_AND_NUMBER.fullmatch(file.stem)):
            return {}
        listing.setdefault(class_name(parts[1]), []).append(file)
    return dict(sorted(listing.items()))


def annotated(tree: Tree, table: Path, folder: Path) -> Listing:
    """As in Tiny ImageNet: each line has a file's name and its class, before any other cells."""
    rows = (line.split("\t") for line in read_lines(table))
    labels = {row[0]: class_name(row[1]) for row in rows if len(row) > 1}
    listing: Listing = {}
    for file in tree.images([folder])[folder]:
        listing.setdefault(labels.get(file.name, ""), []).append(file)
    tree.leave_out(listing.pop("", []), f"as {table.name} gives them no label")
    return dict(sorted(listing.items()))
