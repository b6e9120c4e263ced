"""--csv and --jsonl: a line for each record, in a new file or on stdout."""

import codecs
import csv
import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from prunery.cli.output import print_lines
from prunery.runs.spreadsheet import as_text
from prunery.terminal import say
from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import user_path

Record = Mapping[str, Any]
_STDOUT = "-"


class RecordFiles:
    """Checks the destinations at once. Stdout gets records as they come, and a file all or none.

    `flat` gives a record's cells under their `columns`, for CSV.
    """

    def __init__(self, arguments: Namespace, flat: Callable[[Record], Record] = dict) -> None:
        given = {f: name for f in ("csv", "jsonl") if (name := getattr(arguments, f)) is not None}
        self._printed = [form for form, name in given.items() if name == _STDOUT]
        self._paths = {form: user_path(name) for form, name in given.items() if name != _STDOUT}
        if len(self._printed) + arguments.json > 1:
            raise PruneryError("Only one of --json, --csv - and --jsonl - can have stdout.")
        if len({*map(os.path.realpath, self._paths.values())}) < len(self._paths):
            raise PruneryError("--csv and --jsonl name the same file.")
        self._check_paths()
        self._lines: dict[str, list[str]] = {form: [] for form in given}
        self._flat, self._columns = flat, list[str]()
        # Asked now, since a progress bar puts a stand-in in stdout's place.
        self._on_terminal = sys.stdout.isatty()

    @property
    def are_asked_for(self) -> bool:
        return bool(self._lines)

    @property
    def take_stdout(self) -> bool:
        return bool(self._printed)

    def begin(self, columns: Sequence[str]) -> None:
        self._columns = [*columns]
        self._put("csv", [_csv_line(columns)])

    def add(self, records: Sequence[Record]) -> None:
        rows = ([_cell(row.get(c)) for c in self._columns] for row in map(self._flat, records))
        self._put("csv", map(_csv_line, rows))
        self._put("jsonl", map(json.dumps, records))

    def finish(self) -> None:
        self._check_paths()
        for form, path in self._paths.items():
            # Without the mark, Excel does not take the file for UTF-8.
            mark = codecs.BOM_UTF8 if form == "csv" else b""
            write_atomically(path, mark + _encoded(self._lines[form]))
            say(f"Wrote {path}")

    def _put(self, form: str, lines: Iterable[str]) -> None:
        if form in self._paths:
            self._lines[form] += lines
        elif form in self._printed and self._on_terminal:
            print_lines(lines)
        elif form in self._printed:
            sys.stdout.buffer.write(_encoded(lines))
            sys.stdout.buffer.flush()

    def _check_paths(self) -> None:
        """Even an earlier file of answers stays: its labels may have been corrected by hand."""
        for form, path in self._paths.items():
            if os.path.lexists(path) and not _is_empty_file(path):
                raise PruneryError(
                    f"{path} exists, and --{form} replaces no file. Choose another name, or "
                    "delete it first."
                )
            folder = next(each for each in path.absolute().parents if os.path.lexists(each))
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise PruneryError(f"{path} cannot be written: {folder} is no writable folder.")


def _is_empty_file(path: Path) -> bool:
    """As `mktemp` leaves it."""
    return path.is_file() and not path.is_symlink() and path.stat().st_size == 0


def _cell(value: object) -> str:
    """Records hold names, probabilities, and whether an answer is sure."""
    if isinstance(value, bool):
        return "sure" if value else "not sure"
    if isinstance(value, float):
        return f"{value:.6f}"
    return "" if value is None else as_text(str(value))


def _csv_line(cells: Sequence[str]) -> str:
    line = io.StringIO()
    # A spreadsheet may also split at these, and would run the piece after them.
    splits = any(mark in cell for cell in cells for mark in ";\t")
    csv.writer(line, quoting=csv.QUOTE_ALL if splits else csv.QUOTE_MINIMAL).writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def _encoded(lines: Iterable[str]) -> bytes:
    """A file's name may have bytes that are not UTF-8. They are spelt out, as on the terminal."""
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
