"""What fails a run, so that it delivers no model: a missed budget, or a broken model."""

import math
from collections.abc import Iterator
from typing import Any

from prunery.runs.folder import RunFolder
from prunery.runs.limits import Figures, cost_text
from prunery.runs.report.accuracy import worst_class_drop
from prunery.runs.report.budgets import cost_limits, nearest_miss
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
    elif result.found_nothing:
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
    if not (nearest := nearest_miss(result)):
        if faults := [each["fault"] for each in result.candidates if "fault" in each]:
            return Finding(faults[-1], Call.STOP, headline, _UNQUANTIZED)
        reason = "The start is already as sparse as a search goes."
        return Finding(reason, Call.STOP, headline, Step("Keep the model that you gave."))
    reachable, step = _reachable(result, nearest)
    reason = (
        f"{reachable} stages/{nearest['name']}.prunery meets that, at "
        f"{ms_text(nearest['latency_ms'])} and {size_text(nearest['file_bytes'])}."
    )
    if result.val_was_seen and not result.start_may_know_test:
        step = Step("Judge it on half of the test images.", "again", {"val_from_test": True})
    return Finding(reason, Call.STOP, headline, step)


def _over_the_budget(result: Result) -> Iterator[Finding]:
    """The last word is the delivered file's, whatever the search made of it."""
    lost = {
        "drop": (result.dense_val_accuracy or 0) - result.val_accuracy,
        "class_drop": worst_class_drop(result.val_by_class) if result.val_by_class else 0,
    }
    if not result.limits.allow_loss(lost):
        reason, step = _reachable(result, lost)
        yield Finding(reason, Call.STOP, "the model lost more than the budget allows.", step)


def _reachable(result: Result, lost: Figures) -> tuple[str, Step]:
    budget = {
        name: max(most, math.ceil(round(10 * lost[name.removeprefix("max_")], 8)) / 10)
        for name, most in result.limits.on_accuracy.items()
    }
    words = " ".join(f"{flag(name)} {most:g}" for name, most in budget.items())
    step = Step("If you can spare that much, allow it.", "again", budget)
    return f"The nearest budget that was reached is {words}.", step


def _over_a_limit(result: Result) -> Iterator[Finding]:
    over = [(g, took, most, limit) for g, took, most, limit in cost_limits(result) if took > most]
    changes: dict[str, Any] = {}
    for goal, measured, *_ in over:
        roomy = _ROOM[goal] * measured
        changes |= (
            {"max_ms": float(f"{roomy:.3g}")} if goal == "speed" else {"max_size": int(roomy)}
        )
    for goal, measured, most, limit in over:
        yield Finding(
            f"The nearest that it came is {cost_text(goal, measured)}, "
            f"{measured / most - 1:.1%} over {limit}.",
            Call.STOP,
            f"the model is over {limit}.",
            Step("If there is room for that, allow it.", "again", changes),
        )
