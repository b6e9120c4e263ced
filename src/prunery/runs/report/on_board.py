"""What a run's model takes on the board that it is for."""

from collections.abc import Iterator

from prunery.runs.report.findings import Finding, Step
from prunery.runs.report.summary import Row, estimate_text, size_text
from prunery.runs.result import Result

FLASH_IT = Step("Write it as a library, and time it on the board.", "arduino")


def board_tables(result: Result) -> list[tuple[Row, list[Row]]]:
    limits = result.limits
    if not (limits.target and result.board_ms and result.board_instructions):
        return []

    def sized(what: str, count: int | None, most: int | None) -> Row:
        share = f"{(count or 0) / most:.0%}" if most else ""
        return what, size_text(most) if most else "-", size_text(count or 0), share

    ms, most = result.board_ms, limits.max_ms
    rows = [
        sized("RAM", result.ram_bytes, limits.max_ram),
        sized("Flash", result.flash_bytes, limits.max_flash),
        (
            "Time",
            f"{most:g} ms" if most else "-",
            estimate_text(ms),
            f"{ms / most:.0%}" if most else "",
        ),
        ("Instructions", "-", f"about {result.board_instructions / 1e6:.3g} million", ""),
    ]
    return [(("", "Limit", f"On {limits.target.label}", "Used"), rows)]


def board_findings(result: Result) -> Iterator[Finding]:
    if (board := result.limits.target) and result.board_ms:
        yield Finding(
            f"On {board.label} at {board.megahertz} MHz, a picture should take "
            f"{estimate_text(result.board_ms)}. That is an estimate from a count of instructions, "
            "and leaves out resizing a camera's frame."
        )
