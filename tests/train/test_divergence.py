import math

import pytest

from prunery.train.divergence import accuracy_fault, far_below, loss_fault
from tests.helpers import TINY, metrics_of, result_of


def losses(value):
    return {"cross_entropy": value, "total": value}


@pytest.mark.parametrize(
    ("first", "mean", "faulty"),
    [
        (1.6, 9.25, True),
        (1.6, math.nan, True),
        (1.6, math.inf, True),
        (1.6, 2.5, False),
        (30, 9, False),
    ],
)
def test_a_loss_far_over_guessing_is_a_fault_unless_the_start_was_worse(first, mean, faulty):
    assert bool(loss_fault(losses(mean), losses(first), classes=5)) == faulty


def test_only_a_fall_that_noise_cannot_explain_is_a_fault():
    assert accuracy_fault(11, start=56, images=300, classes=10)
    assert not accuracy_fault(40, start=56, images=300, classes=10)
    assert not accuracy_fault(11, start=56, images=9, classes=10)
    assert far_below(60, 82, 300) and not far_below(75, 82, 5000) and not far_below(60, 82, 20)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_run_goes_back_and_lowers_its_rate(cli, npz, optimizer):
    how = f"--optimizer {optimizer} --lr 1e30 --schedule constant --epochs 5"
    printed = cli(f"train {TINY} --dataset {npz} {how} --out run")
    epochs = metrics_of("run")
    assert "diverged in epoch 1" in printed.err
    assert [each["epoch"] for each in epochs] == [1, 2, 3, 4, 5]
    assert all(each["lr"] < 1 and each["loss"] < 3.2 for each in epochs)
    assert result_of("run")["test_accuracy"] > 60


def test_a_recovered_epoch_has_the_bits_of_one_that_began_at_the_lower_rate(cli, npz):
    words = f"train {TINY} --dataset {npz} --schedule constant --epochs 1"
    cli(f"{words} --lr 65536 --out recovered")
    cli(f"{words} --lr {metrics_of('recovered')[0]['lr']!r} --out direct")
    assert result_of("recovered")["weights_digest"] == result_of("direct")["weights_digest"]
