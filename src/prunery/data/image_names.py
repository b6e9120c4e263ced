"""From a table's cell to the image files that it may name."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from prunery.data.names import class_name, has_image_suffix, image_stem
from prunery.data.tree import Tree

Finder = Callable[[str], list[Path]]


def by_path(_tree: Tree, folder: Path) -> Finder:
    def find(cell: str) -> list[Path]:
        path = Path(os.path.normpath(folder / cell.replace("\\", "/")))
        return [path] if has_image_suffix(cell) and os.path.isfile(path) else []

    return find


def by_name(tree: Tree, folder: Path) -> Finder:
    """For a name without its folder or suffix, or with the folders of another machine."""
    if not tree.has_images(folder) and folder.resolve().parent != Path(folder.resolve().anchor):
        folder = folder.resolve().parent
    index = defaultdict(list)
    for _, each in tree.walk([folder.resolve()], []):
        for file in tree[each].images:
            index[_key(file.name)].append(file)
            index[_key(f"{each.name}/{file.name}")].append(file)

    def find(cell: str) -> list[Path]:
        steps = cell.replace("\\", "/").split("/")
        files = index.get(_key("/".join(steps[-2:]))) or index.get(_key(steps[-1]), [])
        for count in range(len(steps), 0, -1):
            if exact := [file for file in files if list(file.parts[-count:]) == steps[-count:]]:
                return exact
        return files

    return find


def _key(name: str) -> str:
    # A spreadsheet takes 007 for a number, and saves 7.
    return class_name(plain_number(image_stem(name))).casefold()


def plain_number(cell: str) -> str:
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", cell)
    return number[1] if number else cell
