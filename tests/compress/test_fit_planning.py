from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunery.compress.fit.levels import SURE_LEVEL, aim_at, next_level
from prunery.compress.search.loop import pick
from prunery.runs.limits import Limits
from prunery.train import loop
from prunery.train.phase import Phase


def candidate(level, accuracy, margin=0.0):
    figures = {"val_accuracy": accuracy, "val_loss": 100 - accuracy, "drop": 0, "drop_error": 1.0}
    return {"level": level, "cost_kept": 8**-level, "margin": margin, **figures}


@given(st.floats(-1.2, 2.0), st.floats(2, 20))
def test_the_levels_close_in_on_the_cheapest_model_that_is_accurate_enough(edge, slope):
    limits, levels, tried = Limits(min_accuracy=80), [SURE_LEVEL], []
    for _ in range(10):
        tried.append(candidate(levels[-1], 80 + slope * (edge - levels[-1])))
        levels.append(next_level(levels, tried, limits, against_baseline=False))
    assert edge - 0.15 <= pick(tried, limits)["level"] <= edge + 1e-6


@given(st.floats(-1.5, 2.2), st.floats(0.01, 5), st.integers(1000, 10**7))
def test_no_aim_is_past_a_limit(level, max_ms, max_size):
    aim = aim_at(level, 1.0, 6_000_000, Limits(max_ms=max_ms, max_size=max_size, min_accuracy=9))
    assert aim.max_ms <= max_ms and aim.max_size <= max_size and not aim.min_accuracy


def test_a_cheaper_model_that_may_have_been_lucky_is_not_picked():
    safe, lucky = candidate(1, 82, margin=1.5), candidate(1.5, 80.5, margin=1.5)
    assert pick([safe, lucky], Limits(min_accuracy=80)) is safe
    assert pick([safe, lucky], Limits(min_accuracy=79)) is lucky
    assert pick([safe, lucky], Limits(min_accuracy=81)) is safe
    assert pick([safe, lucky], Limits(min_accuracy=83)) is None


@given(st.lists(st.floats(0.5, 3), min_size=30, max_size=30), st.floats(10, 100))
def test_a_phase_ends_within_two_epochs_of_its_time(paces, seconds):
    phase, now, epoch = Phase("p", 30, None, None, None, None, seconds=seconds), 0.0, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: now))
        while epoch < phase.epochs:
            began, now, epoch = now, now + paces[epoch], epoch + 1
            phase = loop._kept_to_time(phase, epoch, 0.0, began)
    assert now <= seconds + 2 * max(paces)
