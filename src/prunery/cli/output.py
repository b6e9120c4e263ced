"""Results on stdout."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from rich import box
from rich.console import Console
from rich.table import Table

from prunery.terminal import printable

_held: list[str] = []


@contextmanager
def json_alone() -> Iterator[None]:
    """Whatever libraries or the user's model print goes to stderr, and the JSON comes last."""
    with redirect_stdout(sys.stderr):
        yield
    if _held:
        print(_held.pop())


def print_json(value: object) -> None:
    """Inside `json_alone`."""
    _held.append(json.dumps(value, indent=1))


def print_line(text: object = "") -> None:
    print(printable(text))


def print_lines(lines: Iterable[object]) -> None:
    """In one piece, so that a progress bar below them is drawn again only once."""
    print("".join(f"{printable(line)}\n" for line in lines), end="", flush=True)


def rule(width: int) -> str:
    """As under a table's header."""
    return box.SIMPLE_HEAD.substitute(Console().options).head_row_horizontal * width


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
