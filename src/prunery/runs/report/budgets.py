"""What a run's budgets were, and how sure it is that they were kept."""

import math
from collections.abc import Iterator

from prunery.runs.report.accuracy import Change
from prunery.runs.report.steps import Finding
from prunery.runs.report.summary import ms_text, size_text
from prunery.runs.result import WHOLE, ClassRow, Goal, Measured, Point, Result
from prunery_runtime.errors import name_some

SEEN = (
    "The model that you gave seems to have been trained on the validation images, which were held "
    "out of the training ones. A loss then reads as larger than it is, and a budget prunes too "
    "little. Only unseen images can tell: --val, or --val-from-test."
)
LIMIT_FLAGS = {"speed": "--max-ms", "size": "--max-size"}


def limit_text(goal: str, amount: float) -> str:
    """Fine enough to tell a model that is just over a limit from the limit."""
    return f"{float(f'{amount:.4g}'):g} ms" if goal == "speed" else f"{amount:,.0f} bytes"


def limits(result: Result) -> list[tuple[str, float, float]]:
    """For each limit on time or size: its goal, the delivered file's figure, and the limit."""
    if not result.goal:
        return []
    every = (
        ("speed", result.latency_ms["engine"], result.goal["max_ms"]),
        ("size", result.file_bytes, result.goal["max_size"]),
    )
    return [(goal, measured, most) for goal, measured, most in every if most is not None]


def found_nothing(result: Result) -> bool:
    """Whether an accuracy budget left only the dense model."""
    return result.accuracy_budget != (None, None) and result.stage == "dense"


def delivered_point(goal: Goal) -> Point | None:
    name = goal["stages"][-1] if goal["stages"] else WHOLE
    return next((point for point in goal["points"] if point["name"] == name), None)


def nearest_miss(result: Result, under_bytes: float = math.inf) -> tuple[str, Measured] | None:
    """Of the sound models that are over the accuracy budget, the one that is least so."""

    def excess(candidate: tuple[str, Measured]) -> float:
        drops = candidate[1]["drop"], candidate[1]["class_drop"]
        pairs = zip(drops, result.accuracy_budget, strict=True)
        return max(lost - most for lost, most in pairs if most is not None)

    missed = [
        (stage, each)
        for stage, each in result.candidates
        if not each["fits"] and "fault" not in each and each["file_bytes"] < under_bytes
    ]
    return min(missed, key=excess, default=None)


def budget_findings(result: Result) -> Iterator[Finding]:
    max_drop, max_class_drop = result.accuracy_budget
    if result.candidates and result.val_by_class and not result.failure:
        yield Finding(_choice(result))
        if max_drop is not None:
            yield Finding(_certainty(Change.of(result.val_by_class), max_drop))
        if max_class_drop is not None:
            yield from map(Finding, _class_certainty(result.val_by_class, max_class_drop))
    elif result.val_by_class and max_drop is not None and found_nothing(result):
        yield from map(Finding, _coarseness(result.val_by_class, max_drop))
    for goal, measured, most in limits(result):
        if measured <= most:
            limit = f"{LIMIT_FLAGS[goal]} {limit_text(goal, most)}"
            yield Finding(f"It takes {limit_text(goal, measured)}, within {limit}.")
    if result.val_was_seen:
        yield Finding(SEEN)


def _choice(result: Result) -> str:
    reason = f"Of {len(result.candidates)} models tried, this is the most pruned within the budget."
    if missed := nearest_miss(result, result.file_bytes):
        stage, nearest = missed
        by_class = result.accuracy_budget[1] is not None
        worst = f" ({nearest['class_drop']:.1f} in its worst class)" if by_class else ""
        reason += (
            f" stages/{stage}.prunery takes {ms_text(nearest['latency_ms'])} and "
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
