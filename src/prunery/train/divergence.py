"""Telling when training has gone wrong."""

import math
from collections.abc import Mapping

MOST_RECOVERIES = 6
_RATE_SHARE = 0.2
_FAR_POINTS, _STANDARD_ERRORS = 10.0, 3.0


def recovered_share(rate: float, recoveries: int) -> float:
    """Of a phase's rate, after so many epochs have diverged. Nothing trains at a rate above 1."""
    return _RATE_SHARE**recoveries / max(1, rate) if recoveries else 1.0


def loss_fault(losses: Mapping[str, float], first: Mapping[str, float], classes: int) -> str | None:
    """From an epoch's mean losses and the worst that it or a cut began with, which may be high."""
    if not math.isfinite(losses["total"]):
        return "the loss is NaN or infinite"
    guessing, loss = math.log(classes), losses.get("cross_entropy", 0.0)
    if loss > max(2 * guessing + 1, first.get("cross_entropy", 0.0)):
        return f"the loss is {loss:.3g}, where guessing gives {guessing:.3g}"
    return None


def accuracy_fault(accuracy: float, start: float, images: int, classes: int) -> str | None:
    """A high rate may cost some points on the way, but not half of the lead over chance."""
    if accuracy < (start + 100 / classes) / 2 and far_below(accuracy, start, images):
        return f"validation fell from {start:.1f}% to {accuracy:.1f}%"
    return None


def far_below(accuracy: float, reference: float, images: int) -> bool:
    """By more than noise on so many images explains."""
    between = (accuracy + reference) / 2
    error = math.sqrt(between * (100 - between) / images)
    return reference - accuracy > max(_FAR_POINTS, _STANDARD_ERRORS * error)
