"""The three numbers of a Confidence, from a model's outputs for validation images."""

import math

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import logsumexp

from prunery_runtime.graph.confidence import class_scores

_COLDEST, _HOTTEST = 0.05, 100.0
# In log-likelihood: the edge of a 95% interval.
_WITHIN_LUCK = 1.92
# A float32 sigmoid cannot tell less than this from zero.
_LEAST_PROBABILITY = 1e-8
# Twice as likely right as wrong; and so likely that no user would call it a doubt.
_LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 0.67, 0.9
# Of 255: above a covered camera's noise, and far below an ordinary photo's 30 or more.
_BLANK_SPREAD = 8.0


def temperature_for(
    outputs: np.ndarray, labels: np.ndarray, ending: str, *, may_sharpen: bool
) -> float:
    """Of the temperatures that the labels do not rule out, the nearest to 1.

    Many images pin it near the likeliest. A few leave it at 1, and a perfect score, whose
    likeliest is 0, sharpens only until two mistakes would have been expected.
    """
    scores = class_scores(outputs, ending)
    if ending == "probabilities":
        # Sigmoids, each for a class of its own, have no softmax to scale.
        if not np.allclose(scores.sum(1), 1, atol=0.01):
            return 1.0
        scores = np.log(np.maximum(scores, _LEAST_PROBABILITY))
    leads = scores - scores[np.arange(len(labels)), labels][:, None]

    def loss(log_temperature: float) -> float:
        return float(logsumexp(leads / math.exp(log_temperature), axis=1).sum())

    bounds = math.log(_COLDEST if may_sharpen else 1), math.log(_HOTTEST)
    best = minimize_scalar(loss, bounds=bounds, method="bounded")
    allowed = best.fun + _WITHIN_LUCK
    if loss(0) <= allowed:
        return 1.0
    nearest = brentq(lambda each: loss(each) - allowed, 0, best.x, xtol=1e-4)
    return float(f"{math.exp(nearest):.3g}")


def threshold_for(chances: np.ndarray) -> float:
    """The average answer's probability, within limits. For calibrated answers, that is where the
    share of mistakes caught most exceeds the share of right answers doubted."""
    return min(max(round(float(chances.max(1).mean()), 2), _LOWEST_THRESHOLD), _HIGHEST_THRESHOLD)


def least_spread_for(spreads: np.ndarray) -> float:
    """At most half of what the faintest hundredth of the images have. One blank image among
    them does not lower it."""
    faintest = float(np.nanquantile(spreads, 0.01, method="higher"))
    return min(_BLANK_SPREAD, math.floor(8 * faintest / 2) / 8)
