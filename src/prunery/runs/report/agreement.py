"""What a run without labels shows: how often the model answers as the dense one does."""

from collections.abc import Iterator

from prunery.runs.report.accuracy import class_drop, wilson_interval
from prunery.runs.report.losses import SLIGHT_LOSS
from prunery.runs.report.steps import Call, Finding, lose_less, score_new_images
from prunery.runs.result import Result

# In points. Some changed answers are gains, so a heavy share is twice a heavy loss.
_HEAVY_CHANGES = 20.0


def agreement_findings(result: Result) -> Iterator[Finding]:
    rows = [row for row in result.by_class if row["images"]]
    low, high = wilson_interval(sum(row["correct"] for row in rows), result.test_images)
    reason = f"The 95% interval on {result.test_images:,} test images is {low:.1f} to {high:.1f}%."
    agrees = f"it agrees with the dense model on {result.test_accuracy:.2f}% of the test images"
    budget = result.limits.max_drop
    if 100 - high > (_HEAVY_CHANGES if budget is None else budget):
        yield Finding(reason, Call.STOP, f"{agrees}.", lose_less(result))
    elif 100 - low <= max(SLIGHT_LOSS, budget or 0):
        yield Finding(reason, Call.SHIP, f"{agrees}.")
    else:
        headline = f"{agrees}, and only labels can tell what that costs."
        yield Finding(reason, Call.MEASURE, headline, score_new_images())
    # The class that most surely differs, and not one of two images.
    worst = min(rows, key=lambda row: wilson_interval(row["correct"], row["images"])[1])
    if worst["lost"] and len(rows) > 1:
        yield Finding(
            f"Of the {worst['images']:,} that the dense model calls {worst['name']}, it agrees on "
            f"{100 - class_drop(worst):.1f}%."
        )
    yield Finding(
        "With no labels, nothing shows which of the two is right, or that the dense model suits "
        "these images."
    )
