"""What a run without labels shows: how often the model answers as the dense one does."""

from prunery.reports.accuracy import class_drop, wilson_interval
from prunery.runs.result import Result

# In points. Some changed answers are gains, so a heavy share is twice a heavy loss.
_FEW_CHANGES, _HEAVY_CHANGES = 3.0, 20.0


def judge_agreement(result: Result) -> tuple[str, str, list[str]]:
    """A level, a headline and the reasons."""
    rows = [row for row in result.by_class if row["images"]]
    low, high = wilson_interval(sum(row["correct"] for row in rows), result.test_images)
    reasons = [
        f"The 95% interval on {result.test_images:,} test images is {low:.1f} to {high:.1f}%.",
        "With no labels, nothing shows which of the two is right, or that the dense model suits "
        "these images. `prunery eval` scores either on labelled ones.",
    ]
    # The class that most surely differs, and not one of two images.
    worst = min(rows, key=lambda row: wilson_interval(row["correct"], row["images"])[1])
    if worst["lost"] and len(rows) > 1:
        reasons.insert(
            1,
            f"Of the {worst['images']:,} that the dense model calls {worst['name']}, it agrees on "
            f"{100 - class_drop(worst):.1f}%.",
        )
    headline = f"It agrees with the dense model on {result.test_accuracy:.2f}% of the test images."
    if 100 - high > _HEAVY_CHANGES:
        advice = "Remove less, train for longer, or set a budget with --max-drop."
        return "bad", f"{headline} {advice}", reasons
    if 100 - low <= _FEW_CHANGES:
        return "good", headline, reasons
    if 100 - result.test_accuracy <= _FEW_CHANGES:
        return "caution", f"{headline} They are too few to be sure of that.", reasons
    return "caution", f"{headline} Look at those that changed before you ship it.", reasons
