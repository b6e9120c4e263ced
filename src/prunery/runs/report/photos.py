"""In words, what a run found among its photos."""

from prunery.runs.review import ReviewCounts


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def worth_a_look(review: ReviewCounts | None) -> dict[str, str]:
    """By the id of each one's section on the page."""
    if not review:
        return {}
    mistakes, suspects, twice = review["mistakes"], review["suspects"] or 0, review["duplicates"]
    labels = f" ({count:,} under two labels)" if (count := review["under_two_labels"]) else ""
    found = {
        "mistakes": (mistakes, f"{counted(mistakes, 'test photo')} that it gets wrong"),
        "suspects": (suspects, f"{counted(suspects, 'training photo')} whose label may be wrong"),
        "duplicates": (twice, f"{counted(twice, 'photo')} found twice{labels}"),
    }
    return {section: words for section, (count, words) in found.items() if count}
