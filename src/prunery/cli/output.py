"""Results on stdout."""

import json
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from prunery.terminal import printable


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def print_line(text: object = "") -> None:
    print(printable(text))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(
            printable(title), justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(table)
