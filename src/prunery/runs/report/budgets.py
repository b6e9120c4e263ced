"""Whether a run kept to its budgets, how sure that is, and how near it came if not."""

import math
from collections.abc import Iterator
from typing import Any

from prunery.runs.limits import COST_SETTINGS, Figures, cost_text
from prunery.runs.report.accuracy import Change, worst_class_drop
from prunery.runs.report.findings import Call, Finding, Step
from prunery.runs.report.summary import costs_text
from prunery.runs.result import Candidate, ClassRow, Result
from prunery.runs.settings.schema import flag
from prunery_runtime.errors import name_some

VAL_WAS_SEEN = (
    "The model that you gave seems to have been trained on the validation images, which were held "
    "out of the training ones. A loss then reads as larger than it is, and a budget prunes too "
    "little. Only unseen images can tell: --val, or --val-from-test."
)
# Another run builds another file, and times wander.
_ROOM = {"speed": 1.15, "size": 1.02, "ram": 1.05, "flash": 1.02}


def _cost_limits(result: Result) -> Iterator[tuple[str, float, float, str]]:
    """For each limit on a cost: its goal, the file's figure, the limit, and its flag."""
    delivered = {"speed": result.board_ms or result.latency_ms["engine"], "size": result.file_bytes}
    delivered |= {"ram": result.ram_bytes or 0, "flash": result.flash_bytes or 0}
    for goal, most in result.limits.on_cost.items():
        yield goal, delivered[goal], most, f"{flag(COST_SETTINGS[goal])} {cost_text(goal, most)}"


def _nearest_miss(result: Result, under_bytes: float = math.inf) -> Candidate | None:
    """Of the sound models that are over the accuracy budget, the one that is least so."""
    missed = [
        each
        for each in result.candidates
        if not each["fits"] and "fault" not in each and each["file_bytes"] < under_bytes
    ]
    return min(missed, key=result.limits.points_over, default=None)


def budget_findings(result: Result) -> Iterator[Finding]:
    max_drop, max_class_drop, *_ = result.limits
    searched = result.limits.on_accuracy and result.candidates
    if searched and result.val_by_class and not result.failure:
        yield Finding(_choice(result))
        if max_drop is not None:
            yield Finding(_certainty(Change.of(result.val_by_class), max_drop))
        if max_class_drop is not None:
            yield from map(Finding, _class_certainty(result.val_by_class, max_class_drop))
    elif result.val_by_class and max_drop is not None and result.found_nothing:
        yield from map(Finding, _coarseness(result.val_by_class, max_drop))
    for goal, measured, most, limit in _cost_limits(result):
        # A board's table has its figures.
        if measured <= most and not result.board_ms:
            yield Finding(f"It takes {cost_text(goal, measured)}, within {limit}.")
    if result.val_was_seen:
        yield Finding(VAL_WAS_SEEN)


def _choice(result: Result) -> str:
    reason = f"Of {len(result.candidates)} models tried, this is the most pruned within the budget."
    if nearest := _nearest_miss(result, result.file_bytes):
        by_class = result.limits.max_class_drop is not None
        worst = f" ({nearest['class_drop']:.1f} in its worst class)" if by_class else ""
        reason += (
            f" stages/{nearest['name']}.prunery takes {costs_text(nearest)}, "
            f"but lost {nearest['drop']:.1f} points{worst}."
        )
    return reason


def _certainty(change: Change, budget: float) -> str:
    reason = (
        f"On {change.images:,} validation images it {change.words}, within --max-drop {budget:g}."
    )
    if change.most <= budget:
        return reason
    reason += f" They are too few to be sure: the true loss may be up to {change.most:.1f}."
    return f"{reason} About {change.images_to_tell(budget):,} would tell."


def _class_certainty(table: list[ClassRow], budget: float) -> Iterator[str]:
    if absent := [row["name"] for row in table if not row["images"]]:
        yield f"--max-class-drop could not be judged for {name_some(absent)}: none in validation."
    changes = {row["name"]: Change.of([row]) for row in table if row["images"]}
    name = max(changes, key=lambda name: changes[name].most)
    if (change := changes[name]).most > budget:
        yield (
            f"Every class is within --max-class-drop {budget:g} in validation, but {name} has "
            f"only {change.images:,} images there, and may have lost up to {change.most:.0f} "
            f"points. About {change.images_to_tell(budget):,} of each class would tell."
        )


def _coarseness(table: list[ClassRow], budget: float) -> Iterator[str]:
    images = Change.of(table).images
    if 0 < budget < 100 / images:
        yield (
            f"With {images:,} validation images, one is {100 / images:.1f} points, so --max-drop "
            f"{budget:g} allows no new mistake. It takes {math.ceil(100 / budget):,} to allow one."
        )


def budget_failures(result: Result) -> Iterator[Finding]:
    if result.quantization_error:
        headline = "in int16 the model does not give its own answers."
        yield Finding(result.quantization_error, Call.STOP, headline, _without_int16(result))
    elif result.found_nothing:
        yield _nothing_fits(result)
    else:
        yield from _over_the_budget(result)
        yield from _over_a_limit(result)


def _without_int16(result: Result) -> Step:
    if result.limits.target:
        return Step("A board runs only int16 models, so start from another net.")
    return Step("Deliver it in float32.", "again", {"quantize": "none"})


def _nothing_fits(result: Result) -> Finding:
    headline = "no pruned model fits the budget."
    if not (nearest := _nearest_miss(result)):
        if faults := [each["fault"] for each in result.candidates if "fault" in each]:
            return Finding(faults[-1], Call.STOP, headline, _without_int16(result))
        reason = "The start is already as sparse as a search goes."
        return Finding(reason, Call.STOP, headline, Step("Keep the model that you gave."))
    reachable, step = _reachable(result, nearest)
    reason = f"{reachable} stages/{nearest['name']}.prunery meets that, at {costs_text(nearest)}."
    if result.val_was_seen and not result.start_may_know_test:
        step = Step("Judge it on half of the test images.", "again", {"val_from_test": True})
    return Finding(reason, Call.STOP, headline, step)


def _over_the_budget(result: Result) -> Iterator[Finding]:
    """The last word is the delivered file's, whatever the search made of it."""
    lost = {
        "drop": (result.dense_val_accuracy or 0) - result.val_accuracy,
        "class_drop": worst_class_drop(result.val_by_class) if result.val_by_class else 0,
    }
    if result.limits.on_accuracy and not result.limits.allow_loss(lost):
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
    over = [(g, took, most, limit) for g, took, most, limit in _cost_limits(result) if took > most]
    # `fit` may have its limits from an earlier run, and takes none of those beside a given one.
    limits = result.limits._asdict() if result.fit else {}
    changes: dict[str, Any] = {name: most for name, most in limits.items() if most}
    for goal, measured, *_ in over:
        roomy = _ROOM[goal] * measured
        changes[COST_SETTINGS[goal]] = float(f"{roomy:.3g}") if goal == "speed" else int(roomy)
    for goal, measured, most, limit in over:
        yield Finding(
            f"The nearest that it came is {cost_text(goal, measured)}, "
            f"{measured / most - 1:.1%} over {limit}.",
            Call.STOP,
            f"the model is over {limit}.",
            Step("If there is room for that, allow it.", "again", changes),
        )
