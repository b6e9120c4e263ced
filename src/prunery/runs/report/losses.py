"""What the test images say of a model: how good it is, and what pruning cost."""

from collections.abc import Iterator

from prunery.runs.report.accuracy import (
    Change,
    class_drop,
    classes_that_paid,
    images_to_tell,
    score_interval,
    wilson_interval,
)
from prunery.runs.report.findings import (
    Call,
    Finding,
    Step,
    learn_more,
    lose_less,
    score_new_images,
)
from prunery.runs.result import Result
from prunery_runtime.errors import name_some

# In points. Without a budget, the loss that passes, and the one that passes for a time or a size.
_SLIGHT_LOSS, _HEAVY_LOSS = 3.0, 10.0
_VAGUE_SCORE = 5.0
# So many images of a class, all missed, show that it is missed more often than not.
_ENOUGH_MISSES = 5
# In points. Some changed answers are gains, so a heavy share is twice a heavy loss.
_HEAVY_CHANGES = 20.0


def loss_findings(result: Result) -> Iterator[Finding]:
    if result.dense_test_accuracy is not None:
        yield from _change(result)
    yield from _score(result)


def absent_classes(result: Result) -> Iterator[Finding]:
    if absent := [row["name"] for row in result.by_class if not row["images"]]:
        yield Finding(
            f"Not in the test images, so not judged: {name_some(absent)}.",
            Call.MEASURE,
            "some classes have no test images.",
            score_new_images(),
        )


def missed_classes(result: Result) -> Iterator[Finding]:
    missed = [row for row in result.by_class if row["images"] and not row["correct"]]
    if not missed:
        return
    missed.sort(key=lambda row: -row["images"])
    worst, named = missed[0], name_some(f"{row['name']} (0 of {row['images']:,})" for row in missed)
    reason = f"It gets no test image of these classes right: {named}."
    if worst["images"] < _ENOUGH_MISSES:
        headline = f"the model may never recognise {worst['name']}."
        yield Finding(reason, Call.MEASURE, headline, score_new_images())
        return
    step = lose_less(result, max_class_drop=_HEAVY_LOSS)
    if not worst.get("dense_correct"):
        longer = learn_more(result).longer
        text = "Train for longer, and draw every class equally often."
        step = Step(text, "again", {"balanced": True}, longer)
    yield Finding(reason, Call.STOP, f"the model never recognises {worst['name']}.", step)


def _interval(result: Result) -> tuple[float, float, str]:
    images = result.test_images
    low, high = score_interval(result.test_accuracy, images)
    return low, high, f"The 95% interval on {images:,} test images is {low:.1f} to {high:.1f}%."


def _score(result: Result) -> Iterator[Finding]:
    images, score = result.test_images, result.test_accuracy
    low, high, reason = _interval(result)
    if high < 50:
        headline = f"at {score:.1f}%, the model is wrong more often than right."
        yield Finding(reason, Call.STOP, headline, learn_more(result))
    elif result.dense_test_accuracy is not None:
        return
    elif score - low > _VAGUE_SCORE:
        middle = (low + high) / 200
        step = score_new_images(images_to_tell(middle * (1 - middle), _VAGUE_SCORE, images))
        headline = f"the model scores {score:.1f}%, but on only {images:,} test images."
        yield Finding(reason, Call.MEASURE, headline, step)
    else:
        yield Finding(reason, Call.SHIP, f"the model scores {score:.2f}%.")


def _change(result: Result) -> Iterator[Finding]:
    change = Change.of(result.by_class)
    max_drop, max_class_drop, *_ = result.limits
    # No class losing more than so much, the whole cannot either.
    allowed = next(iter(result.limits.on_accuracy.values()), None)
    if allowed is None:
        allowed = _HEAVY_LOSS if result.limits.on_cost else _SLIGHT_LOSS
    # Few test splits can rule out one point. The count must fit, and the worst case be slight.
    bound = allowed if change.drop > allowed else max(allowed, _SLIGHT_LOSS)
    reason = (
        f"Accuracy changed by {0 - change.drop:+.2f} points on {change.images:,} test images "
        f"(95% interval {-change.most:+.1f} to {-change.least:+.1f})."
    )
    counted = f"it {change.words} on {change.images:,} test images"
    paid = classes_that_paid(result.by_class)
    if change.least > allowed:
        headline = f"{counted}, surely more than {allowed:g}."
        yield Finding(reason, Call.STOP, headline, lose_less(result))
    elif max(change.most, change.drop) > bound:
        headline = f"{counted}, too few to tell whether the true loss is over {bound:g}."
        step = score_new_images(change.images_to_tell(bound))
        yield Finding(reason, Call.MEASURE, headline, step)
    else:
        most = f", and the true loss is at most {change.most:.1f}" if change.most > 0 else ""
        hurt = f" It lost more in {name_some(row['name'] for row in paid)}." if paid else ""
        call = (
            Call.SHIP_WITH_CARE if paid or change.most > max(_SLIGHT_LOSS, max_drop or 0) else None
        )
        yield Finding(reason, call or Call.SHIP, f"{counted}{most}.{hurt}")
    if paid:
        named = name_some(f"{row['name']} ({-class_drop(row):+.1f})" for row in paid)
        reason = f"These classes lost more than luck explains: {named}."
        worst = max(paid, key=lambda row: Change.of([row]).least)
        class_bound = allowed + _HEAVY_LOSS if max_class_drop is None else max_class_drop
        yield Finding(
            reason,
            Call.STOP if Change.of([worst]).least > class_bound else None,
            f"the class {worst['name']} lost {class_drop(worst):.1f} points.",
            lose_less(result, max_class_drop=_HEAVY_LOSS),
        )


def agreement_findings(result: Result) -> Iterator[Finding]:
    """With no labels: how often the model answers as the dense one does."""
    rows = [row for row in result.by_class if row["images"]]
    low, high, reason = _interval(result)
    agrees = f"it agrees with the dense model on {result.test_accuracy:.2f}% of the test images"
    budget = result.limits.max_drop
    if 100 - high > (_HEAVY_CHANGES if budget is None else budget):
        yield Finding(reason, Call.STOP, f"{agrees}.", lose_less(result))
    elif 100 - low <= max(_SLIGHT_LOSS, budget or 0):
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
