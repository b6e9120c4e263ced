import re
import warnings

import pytest

from prunery.errors import PruneryWarning
from prunery.jobs.train import warn_of_short_soft_pruning
from prunery.settings.train import TrainSettings


def warning_for(**changes):
    with warnings.catch_warnings(record=True, action="always", category=PruneryWarning) as caught:
        warn_of_short_soft_pruning(TrainSettings(**{"prune": "soft_filter"} | changes))
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("start", [0, 1, 3])
def test_the_advised_fraction_fixes_the_mask_at_the_first_pruning(start):
    for epochs in range(6, 200):
        run = {"epochs": epochs, "prune_start_epoch": start}
        advised = float(re.search(r"--fixed-fraction ([\d.]+)", warning_for(**run))[1])
        assert TrainSettings(**run, fixed_fraction=advised).fixed_from == start
        assert not warning_for(**run, fixed_fraction=advised)


@pytest.mark.parametrize(
    "run", [{}, {"epochs": 60, "prune": "none"}, {"epochs": 60, "pruning_rate": 1}]
)
def test_the_papers_length_and_a_run_that_prunes_nothing_get_no_warning(run):
    assert not warning_for(**run)
