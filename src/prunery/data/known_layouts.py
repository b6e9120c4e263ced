"""Labels and splits in the forms of well-known datasets: file names, annotations and lists."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from prunery.data.names import class_name, image_stem, part_named
from prunery.data.tree import Listing, Tree, read_text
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
    rows = (line.split("\t") for line in read_text(table).splitlines())
    labels = {row[0]: class_name(row[1]) for row in rows if len(row) > 1}
    listing: Listing = {}
    for file in tree.images([folder])[folder]:
        listing.setdefault(labels.get(file.name, ""), []).append(file)
    tree.leave_out(listing.pop("", []), f"as {table.name} gives them no label")
    return dict(sorted(listing.items()))


def divided_by_lists(tree: Tree, whole: Listing, folders: Sequence[Path]) -> dict[str, Listing]:
    """As in Food-101: a line of train.txt or test.txt, in one of `folders`, ends in CLASS/NAME."""
    lists = [f for each in folders for f in sorted(each.glob("*.txt")) if part_named(f.stem)]
    names = {str(part_named(each.stem)): _listed_keys(each) for each in lists}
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


def _listed_keys(path: Path) -> set[str]:
    return {_key(Path(line.strip().replace("\\", "/"))) for line in read_text(path).splitlines()}


def _key(path: Path) -> str:
    return class_name(f"{path.parent.name}/{image_stem(path.name)}")
