"""How many points a model has lost, from validation images too few to count them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression, minimize_scalar
from scipy.special import softmax

# How far the Brier score may stray from the accuracy: in points, and as a share of the drop.
_STRAY, _STRAY_SHARE = 0.25, 0.15
# What mild pruning may really cost, in points.
_MILD_DROP = 0.5
# Each model that shows the same loss may put half a standard error of it down to luck.
_MOST_WITNESSES = 3
# In points. With a few dozen images, luck could otherwise excuse any loss.
_MOST_LUCK = 1.5


class Drop(NamedTuple):
    """In points. `error` is the standard error of `estimate`."""

    counted: float
    estimate: float
    error: float


def brier_scores(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """For each image, at the temperature that suits the model, so that mere confidence is free."""
    logits = np.nan_to_num(logits.astype(float), posinf=1e30, neginf=-1e30)
    logits /= max(float(np.median(logits.std(1))), 1e-30)
    rows = np.arange(len(labels))

    def scores(log_sharpness: float) -> np.ndarray:
        chances = softmax(logits * math.exp(log_sharpness), 1)
        return np.square(chances).sum(1) - 2 * chances[rows, labels] + 1

    return scores(minimize_scalar(lambda x: scores(x).mean(), bounds=(-4, 6)).x)


def estimate_drop(labels: np.ndarray, dense: np.ndarray, pruned: np.ndarray) -> Drop:
    """From both models' logits.

    A count turns on the few images near a boundary. The Brier score moves a little with every
    image, and is scaled here to the rate of errors. The more images, the more the count weighs.
    """
    wrong = np.stack([100.0 * (each.argmax(1) != labels) for each in (dense, pruned)])
    soft = np.stack([brier_scores(labels, each) for each in (dense, pruned)])
    counted, smooth = wrong[1] - wrong[0], (soft[1] - soft[0]) * wrong.sum() / max(soft.sum(), 1e-9)
    stray = (_STRAY + _STRAY_SHARE * abs(smooth.mean())) ** 2
    trust = stray / (stray + np.var(counted - smooth) / len(labels))
    blend = smooth + trust * (counted - smooth)
    # Two models that agree on every image may yet differ on the next one.
    variance = blend.var() / len(labels) + (1 - trust) ** 2 * stray + (100 / len(labels)) ** 2 / 4
    return Drop(float(counted.mean()), float(blend.mean()), math.sqrt(variance))


def judged_drops(drops: Sequence[float], errors: Sequence[float]) -> list[float]:
    """Estimates along a descent, the mildest model first, each in the light of the others.

    Removing more does not gain accuracy, so each moves a little towards a rising trend. And a loss
    that even the best models show is, as far as noise allows, the dense model's luck on these
    images: the more of them show it, the more so.
    """
    found, error = np.array(drops), np.array(errors)
    # A model that a later one clearly beats was short of training, and says nothing of that one.
    capped = np.minimum(found, np.minimum.accumulate(found[::-1])[::-1] + error / 2)
    trend = np.clip(isotonic_regression(capped).x, found - error / 2, found + error / 2)
    least, noise = trend.min(), error[trend.argmin()]
    witnesses = min(_MOST_WITNESSES, int(np.count_nonzero(found <= found.min() + noise)))
    most = min(_MOST_LUCK, witnesses * noise / 2)
    luck = np.clip(least * noise**2 / (noise**2 + _MILD_DROP**2), 0, most)
    return (trend - luck).tolist()
