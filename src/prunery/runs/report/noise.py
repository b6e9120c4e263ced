"""Which ratios of times may be claimed, given how much the rounds of a timing disagree."""

import itertools
import math
from collections.abc import Mapping, Sequence

# The fewest that can give a 99% interval.
LEAST_ROUNDS = 8
_CHANCE = 0.01
# Two loads of one model can differ by this much, round after round.
_LEAST_RATIO = 1.05
_WIDEST_STEADY_INTERVAL = 1.5


def ratio_interval(baseline: Sequence[float], other: Sequence[float]) -> list[float]:
    """99% for the median ratio within a round, by the sign test: timings have no bell curve."""
    ratios = sorted(a / b for a, b in zip(baseline, other, strict=True))
    tails = itertools.accumulate(math.comb(len(ratios), n) for n in itertools.count())
    outside = sum(
        1 for _ in itertools.takewhile(lambda n: n / 2 ** len(ratios) <= _CHANCE / 2, tails)
    )
    return [ratios[outside - 1], ratios[-outside]]


def is_unsteady(intervals: Mapping[str, list[float]] | None) -> bool:
    """Whether the noise could hide a difference that matters."""
    return any(high > _WIDEST_STEADY_INTERVAL * low for low, high in (intervals or {}).values())


def claimed_speedup(
    latency: Mapping[str, float],
    intervals: Mapping[str, list[float]] | None,
    baseline: str,
    name: str,
) -> float | None:
    """How many times as fast as `baseline` it is, or None if noise could explain that.

    The first release recorded no intervals.
    """
    ratio = latency[baseline] / latency[name]
    low, high = intervals[f"{baseline}/{name}"] if intervals else (ratio, ratio)
    shows = (ratio > _LEAST_RATIO and low > 1) or (ratio < 1 / _LEAST_RATIO and high < 1)
    return ratio if shows else None
