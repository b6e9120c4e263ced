import re
import warnings

import pytest

from prunery.errors import PruneryWarning
from prunery.jobs.train import warn_of_short_soft_pruning
from prunery.settings.train import TrainSettings

SOFT = {"prune": "soft_filter", "epochs": 60, "lr": 0.1}


def warning_for(**changes):
    with warnings.catch_warnings(record=True, action="always", category=PruneryWarning) as caught:
        warn_of_short_soft_pruning(TrainSettings(**SOFT | changes))
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("start", [0, 1, 3])
def test_the_advised_fraction_fixes_the_mask_at_the_first_pruning(start):
    for epochs in range(6, 200):
        run = {"epochs": epochs, "prune_start_epoch": start}
        advised = float(re.search(r"--fixed-fraction (\d\.\d+)", warning_for(**run))[1])
        assert TrainSettings(**run, fixed_fraction=advised).fixed_from == start
        assert not warning_for(**run, fixed_fraction=advised)


@pytest.mark.parametrize(
    "run", [{"epochs": 200}, {"lr": 0.01}, {"prune": "none"}, {"pruning_rate": 1}]
)
def test_the_papers_length_a_mild_rate_and_no_pruning_get_no_warning(run):
    assert not warning_for(**run)


def test_a_fraction_in_hundredths_fixes_that_many_of_a_hundred_epochs():
    for fixed in range(101):
        assert TrainSettings(epochs=100, fixed_fraction=fixed / 100).fixed_from == 100 - fixed
