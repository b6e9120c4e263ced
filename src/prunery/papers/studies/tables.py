"""A table as CSV, Markdown or LaTeX. In each, users' names stay text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from prunery.runs.spreadsheet import is_formula

Entry = str | int | float | None
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]

    def text_rows(self) -> list[list[str]]:
        return [
            [_text(name, entry) for name, entry in zip(self.header, row, strict=True)]
            for row in self.rows
        ]

    def without_empty_columns(self) -> "Table":
        kept = [
            n for n in range(len(self.header)) if any(row[n] not in (None, "") for row in self.rows)
        ]
        rows = [[row[n] for n in kept] for row in self.rows]
        return Table(self.name, self.title, self.note, [self.header[n] for n in kept], rows)


def _text(column: str, entry: Entry) -> str:
    if isinstance(entry, float):
        return f"{entry:g}" if column == "Sparsity" else f"{entry:.2f}"
    if isinstance(entry, int):
        return f"{entry:,}"
    return "-" if entry is None else " ".join(entry.split())


def as_csv(table: Table) -> bytes:
    def field(entry: Entry) -> Entry:
        if isinstance(entry, str) and is_formula(entry):
            return f"'{entry}"
        return round(entry, 6) if isinstance(entry, float) else entry

    buffer = io.StringIO()
    csv.writer(buffer).writerows([table.header, *([field(e) for e in row] for row in table.rows)])
    return buffer.getvalue().encode("utf-8-sig", errors="replace")


def as_markdown(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.text_rows()]
    lines = (
        " | ".join(re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text) for text in row) for row in rows
    )
    return f"## {table.title}\n\n{table.note}\n\n" + "".join(f"| {line} |\n" for line in lines)


def as_latex(table: Table) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in text)

    header, *rows = (
        " & ".join(map(escaped, row)) + r" \\" for row in [table.header, *table.text_rows()]
    )
    columns = "".join("l" if isinstance(entry, str) else "r" for entry in table.rows[0])
    lines = [r"\begin{table}", rf"\caption{{{escaped(f'{table.title}. {table.note}')}}}"]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])
