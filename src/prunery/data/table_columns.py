"""Which of a table's columns give each image's class, and which its split."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from prunery.data.names import (
    class_name,
    has_image_suffix,
    label_faults,
    part_named,
    plain_number,
    words,
)
from prunery_runtime.errors import PruneryError, name_some

# In order of trust.
_LABEL_WORDS = (
    {"label", "labels", "class", "classes", "classname", "classid"},
    {"target", "category"},
    {"breed", "species", "diagnosis", "dx"},
)
_FORMS = set("name names id ids idx index code num number no int str text encoded true gt".split())
_FLAGS = {"1": True, "true": True, "0": False, "false": False, "": False}

Row = tuple[int, list[str]]
# From a cell to the image files that it may name.
Finder = Callable[[str], list[Path]]


class NoLabelsError(PruneryError):
    """A table that is about something else, or that only lists images."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    image_column: int
    find: Finder

    def cells(self, column: int) -> list[str]:
        return [row[column] for _, row in self.rows]

    def flags(self, column: int) -> list[bool]:
        """Empty unless the column has a name, and only yes and no in it."""
        flags = [_FLAGS.get(plain_number(cell).lower()) for cell in self.cells(column)]
        return [*map(bool, flags)] if self.header[column] and None not in flags else []


def is_label(name: str) -> bool:
    return any(_subject(name) in group for group in _LABEL_WORDS)


def _subject(name: str) -> str:
    """What a column holds: dog_breed and breed_id hold breeds, but label_source holds sources."""
    return next((word for word in reversed(words(name)) if word not in _FORMS), "")


def splits(table: Table, notes: list[str]) -> tuple[list[str], list[int]]:
    """Each row's split, and the columns that say so. Both are empty if none does."""
    columns = [
        n for n, name in enumerate(table.header) if n != table.image_column and not is_label(name)
    ]
    named = {n: parts for n in columns if (parts := _named_splits(table, n))}
    best = max(named.values(), key=lambda parts: len(set(parts)), default=[])
    marks = {
        n: (part, table.flags(n))
        for n in columns
        if words(table.header[n])[:1] == ["is"] and (part := part_named(table.header[n]))
    }
    # Where most rows are valid, the word means sound.
    marks = {
        n: (part, flags)
        for n, (part, flags) in marks.items()
        if any(flags) and (part != "val" or 2 * sum(flags) <= len(flags))
    }
    if not marks or len(set(best)) > 1:
        return best, [*named]
    notes.append(
        f"The split follows {name_some(table.header[n] for n in marks)} in {table.path.name}."
    )
    marked = dict(marks.values())
    rest = "test" if "train" in marked else "train"
    parts = [next((p for p in marked if marked[p][n]), rest) for n in range(len(table.rows))]
    return parts, [*named, *marks]


def _named_splits(table: Table, column: int) -> list[str]:
    cells, name = table.cells(column), table.header[column]
    parts = {
        cell: part
        for cell in set(cells)
        if not has_image_suffix(cell) and (part := part_named(cell))
    }
    if not (strange := sorted(set(cells) - parts.keys())):
        return [parts[cell] for cell in cells]
    if words(name) == ["split"] or len({parts[cell] for cell in parts if cell.isalpha()}) > 1:
        raise PruneryError(
            f"The column {name or column + 1} of {table.path} holds "
            f"{name_some(map(repr, strange))}. A split column takes train, val and test."
        )
    return []


def labels(
    table: Table, split_columns: list[int], known: Collection[str]
) -> tuple[list[str], list[str]]:
    """Each row's class, and the classes in order. `known` has the model's classes, if any."""
    header, skip = table.header, (table.image_column, *split_columns)
    cells = {n: table.cells(n) for n in range(len(header)) if n not in skip}
    letters = {header[n].lower(): n for n in cells}
    # Beside an x, y is a coordinate.
    y = [letters["y"]] if "y" in letters and "x" not in letters else []
    by_trust = ([n for n in cells if _subject(header[n]) in group] for group in _LABEL_WORDS)
    named = next(filter(None, ([n for n in each if any(cells[n])] for each in (*by_trust, y))), [])
    if not named and any(_subject(header[n]) in _LABEL_WORDS[0] for n in cells):
        raise _no_labels(table)
    cells = {n: c for n, c in cells.items() if n in named or _may_be_classes(c)}
    flags = {n: each for n in cells if (each := table.flags(n))}
    rows = list(zip(*flags.values(), strict=True))
    one_hot = len(flags) > 1 and all(row.count(True) <= 1 for row in rows)
    if one_hot and set(named) <= set(flags) and len(named) != 1:
        names = [class_name(header[n]) for n in flags]
        found = [names[row.index(True)] if True in row else "" for row in rows]
        _require_classes(table, found, names)
        return found, names
    if not cells:
        raise _no_labels(table)
    columns = named or list(cells)
    first = letters["label"] if letters.get("label") in columns else columns[0]
    # A class's number beside its name says the same thing twice.
    equivalent = [n for n in columns if _agree(cells[n], cells[first])]
    if equivalent != columns and first != letters.get("label"):
        # A gap in one of two such columns is enough to set them apart.
        for n in named:
            _require_classes(table, cells[n], known)
        many = " prunery takes one label an image." if len(flags) == len(columns) else ""
        raise PruneryError(
            f"In {table.path}, any of the columns {name_some(header[n] or n + 1 for n in columns)} "
            f"may hold the class. Call that one `label`.{many}"
        )
    numbers = [
        n for n in equivalent if all(plain_number(cell).isdecimal() for cell in cells[n] if cell)
    ]
    column = next((n for n in equivalent if n not in numbers), equivalent[0])
    found = [plain_number(c) if column in numbers else class_name(c) for c in cells[column]]
    _require_classes(table, found, known)
    keys = map(plain_number, cells[numbers[0]]) if numbers else found
    by_key = dict(zip(keys, found, strict=True))
    return found, [by_key[key] for key in _in_order(list(by_key))]


def _may_be_classes(cells: list[str]) -> bool:
    """Not ids, which differ on every row, nor measurements."""
    fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in cells)
    return any(cells) and len(set(cells)) < len(cells) and not fractions


def _require_classes(table: Table, found: list[str], known: Collection[str]) -> None:
    faults = label_faults(found, known)
    bad = [(row, label) for row, label in zip(table.rows, found, strict=True) if label in faults]
    if bad and len(bad) == len(found) and len(faults) == 1:
        raise _no_labels(table)
    if bad:
        (line, row), label = bad[0]
        image = row[table.image_column] or "the row"
        others = name_some(line for (line, _), _ in bad[1:])
        raise PruneryError(
            f"On line {line} of {table.path}, {image} {faults[label]}. "
            f"Give it its class, or delete the row.{others and f' So too on line {others}.'}"
        )


def _no_labels(table: Table) -> NoLabelsError:
    return NoLabelsError(f"{table.path} lists images but no labels, so it is not read.")


def _agree(first: list[str], second: list[str]) -> bool:
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _in_order(names: list[str]) -> list[str]:
    numbers = all(name.isdecimal() for name in names)
    return sorted(names, key=int) if numbers else sorted(names)
