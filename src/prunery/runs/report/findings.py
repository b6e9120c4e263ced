"""What a finding asks of the user, and the steps that it can lead to."""

from collections.abc import Mapping
from enum import IntEnum
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from prunery.runs.result import Result

NEW_IMAGES = "new-images"


class Call(IntEnum):
    """The gravest finding makes the verdict."""

    SHIP = 1
    SHIP_WITH_CARE = 2
    MEASURE = 3
    STOP = 4


class Step(NamedTuple):
    """`again` repeats the run with the `longer` settings doubled, and with `changes`, in which
    None goes back to the default."""

    text: str
    action: Literal["again", "eval", "bench", "int8", "arduino"] | None = None
    changes: Mapping[str, Any] = MappingProxyType({})
    longer: tuple[str, ...] = ()


SERVE = Step("Check its speed, and copy model.prunery to where it will serve.", "bench")
MORE_MINUTES = Step("Let the search go on for longer.", "again", longer=("minutes",))


class Finding(NamedTuple):
    """With no `call`, it is only worth knowing. A `reason` gives no advice, so that the verdict
    has one next step. The `headline` follows the call's opening words."""

    reason: str
    call: Call | None = None
    headline: str = ""
    step: Step = SERVE


def score_new_images(count: int | None = None) -> Step:
    many = f"about {count:,} " if count else ""
    return Step(
        f"Put {many}labelled images that the model has never seen in {NEW_IMAGES}/, in a folder "
        "for each class, and score it on them.",
        "eval",
    )


def learn_more(result: Result) -> Step:
    """For a model that was poor before any pruning."""
    if result.fit:
        return MORE_MINUTES
    if result.command == "train":
        text = "Train for longer, at the default rate."
        return Step(text, "again", {"lr": None}, ("epochs",))
    text = "Train the dense model for longer, at the default rate."
    if "dense" not in result.epochs:
        text = (
            "If the class order (--classes) and the normalisation (--mean, --std) are right, the "
            "model that you gave does not know these images. Train it on them first."
        )
    return Step(text, "again", {"dense_lr": None}, ("dense_epochs",))


def lose_less(result: Result, **budgets: float) -> Step:
    """For a model that pruning has harmed. A budget that let that through is halved."""
    if result.command != "prune":
        return learn_more(result)
    if result.limits.target and not result.limits.on_accuracy:
        # A milder cut would not fit the board.
        return Step("Prune for longer.", "again", longer=("epochs",))
    given = result.limits.on_accuracy
    changes: dict[str, Any] = dict.fromkeys(("sparsity", "keep", "max_ms", "max_size", "lr"))
    changes |= given
    if result.goal:
        changes["goal"] = result.goal["name"]
    for name, most in (budgets or {"max_drop": 1.0}).items():
        changes[name] = most if (was := given.get(name)) is None else min(was, 2 * most) / 2
    if not given:
        return Step("Let the run find how much can go.", "again", changes)
    return Step("Prune within a tighter budget, and for longer.", "again", changes, ("epochs",))
