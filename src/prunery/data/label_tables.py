"""Labels in a CSV: from its rows to the files of each class and split."""

import csv
import io
import json
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from prunery.data import table_columns
from prunery.data.names import (
    class_name,
    has_image_suffix,
    image_stem,
    part_named,
    plain_number,
    words,
)
from prunery.data.table_columns import Finder, NoLabelsError, Row, Table, is_label
from prunery.data.tree import Listing, Tree, read_text
from prunery.runs.spreadsheet import as_name
from prunery_runtime.errors import PruneryError, name_some

_IMAGE_WORDS = {"image", "img", "file", "filename", "filepath", "filepaths", "path", "fname"}
_ROWS_SAMPLED = 200


def table_listings(
    tree: Tree, tables: Sequence[Path], known: Collection[str]
) -> dict[str, Listing]:
    """Every listing has all the classes, in their order. Tables with no labels are passed over."""
    labelled: dict[tuple[str, Path], str] = {}
    classes: dict[str, None] = {}
    read: dict[str, Path] = {}
    passed_over = []
    for path in sorted(tables, key=lambda path: _table_part(tree, path) != "train"):
        try:
            table = _read(tree, path)
            parts, split_columns = table_columns.splits(table, tree.notes)
            labels, names = table_columns.labels(table, split_columns, known)
        except NoLabelsError as error:
            passed_over.append(str(error))
            continue
        part = _table_part(tree, path)
        if read.setdefault(part, path) != path:
            raise PruneryError(f"{read[part]} and {path} both have labels. Give --dataset one.")
        classes |= dict.fromkeys(names)
        for line, own, file, label in _entries(tree, table, labels, parts):
            if (other := labelled.setdefault((own, file), label)) != label:
                raise PruneryError(
                    f"Line {line} of {path} labels {file.name} {label!r}, and an earlier line "
                    f"{other!r}. prunery takes one label an image."
                )
    if not labelled:
        raise NoLabelsError(" ".join(passed_over))
    tree.notes += passed_over
    files = {file for _, file in labelled}
    beside = (f for folder in sorted({f.parent for f in files}) for f in tree[folder].images)
    tree.leave_out([f for f in beside if f not in files], "as no row gives them a label")
    listings: dict[str, Listing] = defaultdict(lambda: {name: [] for name in classes})
    for (part, file), label in sorted(labelled.items()):
        listings[part][label].append(file)
    if untrained := [name for name, own in listings.get("train", {}).items() if not own]:
        tree.notes.append(f"These classes have no training images: {name_some(untrained)}.")
    return dict(listings)


def stated_labels(tree: Tree, path: Path) -> dict[Path, str]:
    """Each file's label, if the table can be read and has a column that is called so."""
    try:
        table = _read(tree, path)
    except PruneryError:
        return {}
    columns = [n for n, name in enumerate(table.header) if is_label(name)]
    found = ((table.find(row[table.image_column]), row) for _, row in table.rows if columns)
    return {
        files[0]: row[columns[0]] for files, row in found if len(files) == 1 and row[columns[0]]
    }


def _table_part(tree: Tree, path: Path) -> str:
    inside = path.parent != tree.root and part_named(path.parent.name)
    return part_named(path.stem) or inside or "train"


def _entries(
    tree: Tree, table: Table, labels: list[str], parts: list[str]
) -> list[tuple[int, str, Path, str]]:
    """The line, split, file and class of each row."""
    entries, whole = [], _table_part(tree, table.path)
    for (line, row), label, part in zip(
        table.rows, labels, parts or [whole] * len(labels), strict=True
    ):
        entries.append((line, part, _file(tree, table, line, row, part, label), label))
    lie_in = [_part_of(tree, file) for _, _, file, _ in entries]
    if not parts and whole == "train" and "train" in lie_in:
        return [
            (line, part or whole, file, label)
            for part, (line, _, file, label) in zip(lie_in, entries, strict=True)
        ]
    return entries


def _rows(path: Path) -> list[Row]:
    """The rows that hold anything, each with the line that it starts on."""
    text = read_text(path)
    # csv.Sniffer fails on title rows and on a single quoted cell.
    lines = text.splitlines()[:_ROWS_SAMPLED]
    delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        ends = [(reader.line_num, [as_name(cell.strip()) for cell in row]) for row in reader]
    except csv.Error as error:
        raise PruneryError(f"{path} cannot be read as CSV: {error}.") from None
    starts = [1, *(end + 1 for end, _ in ends)]
    return [(start, row) for start, (_, row) in zip(starts, ends, strict=False) if any(row)]


def _json_rows(path: Path) -> list[Row]:
    """Hugging Face's metadata.jsonl, as a header and rows."""
    try:
        lines = enumerate(read_text(path).split("\n"), 1)
        records = {n: dict(json.loads(line)) for n, line in lines if line.strip()}
    except (ValueError, TypeError):
        raise PruneryError(f"{path} is not UTF-8 text with a JSON object on each line.") from None
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = ((n, [each.get(key) for key in keys]) for n, each in records.items())
    return [
        (0, keys),
        *((n, ["" if v is None else str(v).strip() for v in row]) for n, row in cells),
    ]


def _read(tree: Tree, path: Path) -> Table:
    written = dict(_json_rows(path) if path.suffix == ".jsonl" else _rows(path))
    width = max(map(len, written.values()), default=0)
    rows = [(line, row + [""] * (width - len(row))) for line, row in written.items()]
    sample = [row for _, row in rows[:_ROWS_SAMPLED]]
    for finder in (_by_path, _by_name):
        find = finder(tree, path.parent)
        found = [[bool(cell and find(cell)) for cell in each] for each in zip(*sample, strict=True)]
        if columns := [n for n, hits in enumerate(found) if any(hits)]:
            break
    else:
        raise NoLabelsError(f"No column of {path} names images in or below its folder.")
    # Above the first image lie the header and any title.
    first = min(found[n].index(True) for n in columns)
    above = [row for row in sample[:first] if not any(map(has_image_suffix, row))]
    header = max(above, key=lambda r: (sum(map(bool, r)), any(map(is_label, r))), default=None)
    header = header or [""] * len(sample[0])
    start = sample.index(header) + 1 if above else 0

    def likeness(n: int) -> tuple[bool, bool, bool, int]:
        # Class numbers and row numbers also name images that are called 0.png and 1.png.
        hits = {row[n] for row, hit in zip(sample, found[n], strict=True) if hit}
        named = set(words(header[n]))
        has_files = any(map(has_image_suffix, hits))
        return has_files, bool(named & _IMAGE_WORDS), "id" in named, len(hits)

    column = max(reversed(columns), key=likeness)

    def is_footer(row: list[str]) -> bool:
        return sum(map(bool, row)) == 1 and not (row[column] and find(row[column]))

    body = [(n, row) for n, row in rows[start:] if row != header and not is_footer(row)]
    names = written[rows[start - 1][0]] if _extent(header) > 1 else None
    _refuse_extra_cells(path, names, {n: written[n] for n, _ in body})
    return Table(path, header, body, column, find)


def _extent(row: list[str]) -> int:
    return max((n for n, cell in enumerate(row, 1) if cell), default=0)


def _refuse_extra_cells(path: Path, header: list[str] | None, rows: dict[int, list[str]]) -> None:
    """An unquoted comma cuts a label short, and pushes the cells after it along."""
    full = [row for row in rows.values() if _extent(row) > 1]
    width = _extent(header) if header else min(map(_extent, full), default=1)
    # The cell that is pushed out may be an empty one.
    written = max(len(header or ()), min(map(len, full), default=0))
    long = [
        n for n, row in rows.items() if _extent(row) > width or (width > 2 and len(row) > written)
    ]
    if long:
        others = name_some(long[1:])
        raise PruneryError(
            f"Line {long[0]} of {path} has more cells than {'the header' if header else 'others'}: "
            f"{name_some(map(repr, rows[long[0]]), 8)}. Put quotes around a cell that holds the "
            f"separator, or give each column a name.{others and f' So too on line {others}.'}"
        )


def _file(tree: Tree, table: Table, line: int, row: list[str], part: str, label: str) -> Path:
    cell = row[table.image_column]
    files = table.find(cell) if cell else []
    if not files:
        raise PruneryError(
            f"Line {line} of {table.path} names {cell!r}, and there is no such image."
        )
    if len(files) > 1:
        files = [f for f in files if _part_of(tree, f) == part] or files
        files = [f for f in files if class_name(f.parent.name) == label] or files
    if len(files) > 1:
        raise PruneryError(
            f"On line {line} of {table.path}, {cell!r} may be {name_some(files, 3)}. Give its path."
        )
    return files[0]


def _part_of(tree: Tree, file: Path) -> str | None:
    return next(filter(None, map(part_named, Path(tree.name(file.parent)).parts)), None)


def _by_path(_tree: Tree, folder: Path) -> Finder:
    def find(cell: str) -> list[Path]:
        path = Path(os.path.normpath(folder / cell.replace("\\", "/")))
        return [path] if has_image_suffix(cell) and os.path.isfile(path) else []

    return find


def _by_name(tree: Tree, folder: Path) -> Finder:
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
