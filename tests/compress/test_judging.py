"""The way that a descent takes, on made-up models."""

import pytest

from prunery.compress.search.descent import best_fit, leg_epochs, next_leg
from prunery.runs.report.accuracy import fits_budget


def chosen_by_a_descent(drop_of, error):
    """`drop_of` takes the cost kept and how many legs have trained the model."""
    points, trained = [], {None: 0}
    for number in range(5):
        if not (leg := next_leg(points, 1.0, 1.0, 4 - number)):
            break
        trained[number] = trained[leg.start] + 1
        drop = drop_of(leg.kept, trained[number])
        points.append(
            {
                "name": number,
                "cost_kept": leg.kept,
                "drop": drop,
                "drop_error": error,
                "class_drop": 0,
            }
        )
        points[-1]["fits"] = fits_budget(points[-1], 1.0, None)
    return min((point["cost_kept"] for point in points if point["fits"]), default=None)


def test_of_two_legs_at_one_cost_the_better_is_delivered():
    legs = [(0.2, 0.0, True), (0.1, 0.9, True), (0.1001, 0.4, True), (0.05, 3.0, False)]
    points = [{"cost_kept": kept, "drop": drop, "fits": fits} for kept, drop, fits in legs]
    assert best_fit(points) is points[2]
    assert best_fit(points[3:]) is None


@pytest.mark.parametrize("edge", [0.6, 0.3, 0.12, 0.05, 0.02])
def test_a_descent_ends_just_inside_the_budget(edge):
    kept = chosen_by_a_descent(lambda kept, _: (edge / kept) ** 2, 0.1)
    assert 0.95 * edge <= kept <= 1.5 * edge


@pytest.mark.parametrize("error", [0.2, 1.1, 2.5])
@pytest.mark.parametrize("drop", [1.01, 2.4, 3.5])
def test_noise_excuses_no_loss(drop, error):
    assert chosen_by_a_descent(lambda *_: drop, error) is None


def test_a_loss_from_too_little_training_does_not_turn_the_descent_back():
    kept = chosen_by_a_descent(lambda kept, legs: 4 / legs**2 + 10 * (kept < 0.03), 0.3)
    assert kept < 0.05


@pytest.mark.parametrize("images", [10, 2200, 5000, 45_000])
def test_the_legs_take_at_most_twice_the_epochs(images):
    for epochs in range(1, 300):
        plan = leg_epochs(epochs, images)
        assert min(plan) >= 1
        assert sum(plan) <= 2 * epochs


def test_the_later_legs_are_fewer_and_longer_on_a_small_dataset():
    assert leg_epochs(8, 45_000) == [2, 6, 2, 2, 2]
    assert leg_epochs(8, 5000) == [2, 6, 3, 3]
    assert leg_epochs(8, 2200) == [2, 6, 6]
    assert all((plan := leg_epochs(n, 45_000))[1] == max(plan) for n in range(1, 300))
