"""Names in a CSV file, which a spreadsheet must neither run nor turn into something else."""

import re

_MONTHS = "january february march april may june july august september october november december"
# The letters that a number, a date or a time may have: 1e5, SEPT2, 9am, 2024-01-02T10:00Z.
_WORDS_IN_VALUES = {
    *(month[:length] for month in _MONTHS.split() for length in (3, 4, 9)),
    *"e a p am pm t z".split(),
}


def is_formula(text: str) -> bool:
    return text.lstrip()[:1] in ("=", "+", "-", "@")


def _is_value(text: str) -> bool:
    text = text.strip().lower()
    if text in ("true", "false") or text.startswith("#"):
        return True
    return bool(re.search(r"\d", text)) and {*re.findall(r"[^\W\d]+", text)} <= _WORDS_IN_VALUES


def as_text(name: str) -> str:
    """Marked with an apostrophe where it needs one. Taking one off always gives the name back."""
    return f"'{name}" if is_formula(name) or _is_value(name) or name.startswith("'") else name


def as_name(cell: str) -> str:
    """Without the mark of `as_text`. A name in single quotes has no such mark."""
    return cell[1:] if as_text(cell[1:]) == cell and not cell.endswith("'") else cell
