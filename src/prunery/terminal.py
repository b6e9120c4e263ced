"""Messages for the terminal, in which users' text stays text."""

import sys

from rich.console import Console
from rich.progress import Progress

# Progress goes to stderr, so that --json has stdout alone.
messages = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: object) -> str:
    """Spell out control characters, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: object) -> None:
    messages.print(printable(text))


def progress() -> Progress:
    """A bar that only a terminal shows. Results go above it there, and a pipe keeps its own."""
    return Progress(
        console=messages,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not messages.is_terminal,
    )


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
