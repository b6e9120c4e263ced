import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prunery.pruning import CubicSchedule, GeometricSchedule


def test_the_papers_interval_and_a_short_runs():
    long, short = CubicSchedule(0.9, 4400), CubicSchedule(0.9, 440)
    assert [n for n in range(1, 3521) if long.is_update(n)] == [*range(100, 3501, 100), 3520]
    assert sum(short.is_update(n) for n in range(1, 353)) == 36


@pytest.mark.parametrize("kind", [CubicSchedule, GeometricSchedule])
@given(st.floats(0, 0.9999), st.floats(0, 1), st.integers(1, 300))
def test_a_ramp_rises_from_its_start_to_its_target(kind, target, share, steps):
    ramp = [kind(target, steps).sparsity_at(step, target * share) for step in range(steps + 1)]
    assert ramp[0] == pytest.approx(target * share, abs=1e-9)
    assert ramp == pytest.approx(sorted(ramp), abs=1e-12)
    assert ramp[-1] == target


def test_half_way_along_a_geometric_ramp_three_of_four_tenfold_cuts_are_made():
    sparsity = GeometricSchedule(0.9999, 100, ramp_end=1).sparsity_at(50)
    assert math.log10(1 - sparsity) == pytest.approx(-3)
