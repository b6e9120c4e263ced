"""How far below the baseline's cost to aim, when accuracy is what is limited.

At level 0 a model takes the baseline's time and bytes. Each level divides both.
"""

from collections.abc import Sequence

from prunery.runs.limits import Limits
from prunery.runs.result import Candidate

_FASTER, _SMALLER = 4.6, 15.5
# The first that is tried.
SURE_LEVEL = 1.0
_LOWEST, _LOWEST_AGAINST_BASELINE, _HIGHEST = -1.5, 0.3, 2.2
# A step grows by so much for each standard error of lead or shortfall, up to the largest.
_STEP, _STEP_FOR_AN_ERROR, _LARGEST_UP, _LARGEST_DOWN = 0.15, 0.15, 0.45, 1.2
_FINEST = 0.12


def aim_at(level: float, baseline_ms: float, baseline_bytes: int, limits: Limits) -> Limits:
    ms, size = baseline_ms / _FASTER**level, round(baseline_bytes / _SMALLER**level)
    ms, size = min(ms, limits.max_ms or ms), min(size, limits.max_size or size)
    return limits._replace(max_ms=ms, max_size=size, min_accuracy=None)


def next_level(
    tried: Sequence[float], candidates: Sequence[Candidate], limits: Limits, against_baseline: bool
) -> float | None:
    """Past the highest that was reached, and short of the lowest that was missed, if any is."""
    # In standard errors. A round that gave up early has no candidate of its level.
    leads = dict.fromkeys(tried, -2.0)
    for level in leads:
        leads[level] = max(
            (
                -(limits.points_over(each) + each["margin"]) / max(each["drop_error"], 0.1)
                for each in candidates
                if each.get("level") == level
            ),
            default=leads[level],
        )
    reached = max((level for level, lead in leads.items() if lead >= -1e-6), default=None)
    missed = min((level for level in leads if reached is None or level > reached), default=None)
    if reached is not None and missed is not None:
        return round((reached + missed) / 2, 2) if missed - reached > _FINEST else missed
    if reached is not None:
        step = min(_LARGEST_UP, _STEP + _STEP_FOR_AN_ERROR * leads[reached])
        return round(min(_HIGHEST, reached + step), 2) if reached < _HIGHEST else None
    if missed is None:
        return SURE_LEVEL
    step = min(_LARGEST_DOWN, _STEP - _STEP_FOR_AN_ERROR * leads[missed])
    return round(max(_LOWEST_AGAINST_BASELINE if against_baseline else _LOWEST, missed - step), 2)
