"""What fails a run, so that it delivers no model: a missed budget, or a broken model."""

import math
from collections.abc import Iterator
from typing import Any

from prunery.runs.folder import RunFolder
from prunery.runs.report.accuracy import within_budget, worst_class_drop
from prunery.runs.report.budgets import LIMIT_FLAGS, found_nothing, limit_text, limits, nearest_miss
from prunery.runs.report.steps import Call, Finding, Step, learn_more, lose_less
from prunery.runs.report.summary import ms_text, size_text
from prunery.runs.result import Result
from prunery.runs.settings.schema import flag
from prunery_runtime.errors import RunFailedError

_UNQUANTIZED = Step("Deliver it in float32.", "again", {"quantize": "none"})
# Another run builds another file, and times wander.
_ROOM = {"speed": 1.15, "size": 1.02}


def failures(result: Result) -> Iterator[Finding]:
    if result.collapsed and not (result.experiment and dense_was_sound(result)):
        yield collapse(result)
    if result.quantization_error:
        headline = "in int16 the model does not give its own answers."
        yield Finding(result.quantization_error, Call.STOP, headline, _UNQUANTIZED)
    elif found_nothing(result):
        yield _nothing_fits(result)
    else:
        yield from _over_the_budget(result)
        yield from _over_a_limit(result)


def require_success(folder: RunFolder, result: Result) -> None:
    """By the figures, so that a finished run fails as often as it is asked for."""
    if not (failure := next(failures(result), None)):
        return
    left = f"It keeps its checkpoints and {folder.report}, but has no model.prunery."
    if folder.model.exists():
        left = f"Do not use {folder.model}, which an earlier prunery left."
    raise RunFailedError(f"The run failed: {failure.headline} {failure.reason} {left}")


def dense_was_sound(result: Result) -> bool:
    return not result.dense_start or result.dense_start["verified"]


def collapse(result: Result) -> Finding:
    reason = f"Its {result.measure} is {result.val_accuracy:.1f}% in validation"
    if result.dense_val_accuracy is not None:
        reason += f", against the dense model's {result.dense_val_accuracy:.1f}%"
    headline = "the model is no better than chance."
    if not (result.at_chance or result.ignores_input):
        headline = "the model has collapsed."
    step = lose_less(result) if dense_was_sound(result) else learn_more(result)
    return Finding(f"{reason}.", Call.STOP, headline, step)


def _nothing_fits(result: Result) -> Finding:
    headline = "no pruned model fits the budget."
    if not (missed := nearest_miss(result)):
        if faults := [each["fault"] for _, each in result.candidates if "fault" in each]:
            return Finding(faults[-1], Call.STOP, headline, _UNQUANTIZED)
        reason = "The start is already as sparse as a search goes."
        return Finding(reason, Call.STOP, headline, Step("Keep the model that you gave."))
    stage, nearest = missed
    reachable, step = _reachable(result, nearest["drop"], nearest["class_drop"])
    reason = (
        f"{reachable} stages/{stage}.prunery meets that, at {ms_text(nearest['latency_ms'])} and "
        f"{size_text(nearest['file_bytes'])}."
    )
    if result.val_was_seen and not result.start_may_know_test:
        step = Step("Judge it on half of the test images.", "again", {"val_from_test": True})
    return Finding(reason, Call.STOP, headline, step)


def _over_the_budget(result: Result) -> Iterator[Finding]:
    """The last word is the delivered file's, whatever the search made of it."""
    drop = (result.dense_val_accuracy or 0) - result.val_accuracy
    class_drop = worst_class_drop(result.val_by_class) if result.val_by_class else 0
    if not within_budget(drop, class_drop, *result.accuracy_budget):
        reason, step = _reachable(result, drop, class_drop)
        yield Finding(reason, Call.STOP, "the model lost more than the budget allows.", step)


def _reachable(result: Result, drop: float, class_drop: float) -> tuple[str, Step]:
    pairs = zip((drop, class_drop), result.accuracy_budget, strict=True)
    budget = {
        name: max(most, math.ceil(round(10 * lost, 8)) / 10)
        for name, (lost, most) in zip(("max_drop", "max_class_drop"), pairs, strict=True)
        if most is not None
    }
    words = " ".join(f"{flag(name)} {most:g}" for name, most in budget.items())
    step = Step("If you can spare that much, allow it.", "again", budget)
    return f"The nearest budget that was reached is {words}.", step


def _over_a_limit(result: Result) -> Iterator[Finding]:
    over = [(goal, measured, most) for goal, measured, most in limits(result) if measured > most]
    changes: dict[str, Any] = {}
    for goal, measured, _ in over:
        roomy = _ROOM[goal] * measured
        changes |= (
            {"max_ms": float(f"{roomy:.3g}")} if goal == "speed" else {"max_size": int(roomy)}
        )
    for goal, measured, most in over:
        limit = f"{LIMIT_FLAGS[goal]} {limit_text(goal, most)}"
        yield Finding(
            f"The nearest that it came is {limit_text(goal, measured)}, "
            f"{measured / most - 1:.1%} over {limit}.",
            Call.STOP,
            f"the model is over {limit}.",
            Step("If there is room for that, allow it.", "again", changes),
        )
