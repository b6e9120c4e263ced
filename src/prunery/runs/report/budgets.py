"""What a run's budgets were, and how sure it is that they were kept."""

import math
from collections.abc import Iterator

from prunery.runs.limits import COST_SETTINGS, cost_text
from prunery.runs.report.accuracy import Change
from prunery.runs.report.steps import Finding
from prunery.runs.report.summary import ms_text, size_text
from prunery.runs.result import Candidate, ClassRow, Result
from prunery.runs.settings.schema import flag
from prunery_runtime.errors import name_some

VAL_WAS_SEEN = (
    "The model that you gave seems to have been trained on the validation images, which were held "
    "out of the training ones. A loss then reads as larger than it is, and a budget prunes too "
    "little. Only unseen images can tell: --val, or --val-from-test."
)


def cost_limits(result: Result) -> Iterator[tuple[str, float, float, str]]:
    """For each limit on time or size: its goal, the file's figure, the limit, and its flag."""
    delivered = {"speed": result.latency_ms["engine"], "size": result.file_bytes}
    for goal, most in result.limits.on_cost.items():
        yield goal, delivered[goal], most, f"{flag(COST_SETTINGS[goal])} {cost_text(goal, most)}"


def nearest_miss(result: Result, under_bytes: float = math.inf) -> Candidate | None:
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
    for goal, measured, most, limit in cost_limits(result):
        if measured <= most:
            yield Finding(f"It takes {cost_text(goal, measured)}, within {limit}.")
    if result.val_was_seen:
        yield Finding(VAL_WAS_SEEN)


def _choice(result: Result) -> str:
    reason = f"Of {len(result.candidates)} models tried, this is the most pruned within the budget."
    if nearest := nearest_miss(result, result.file_bytes):
        by_class = result.limits.max_class_drop is not None
        worst = f" ({nearest['class_drop']:.1f} in its worst class)" if by_class else ""
        reason += (
            f" stages/{nearest['name']}.prunery takes {ms_text(nearest['latency_ms'])} and "
            f"{size_text(nearest['file_bytes'])}, but lost {nearest['drop']:.1f} points{worst}."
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
