"""The estimate of a loss, and the way that a descent takes, on made-up models."""

import numpy as np
import pytest

from prunery.jobs.goals.descent import best_fit, judge, leg_epochs, next_leg
from prunery.jobs.goals.drop import estimate_drop


def two_models(count, random):
    """Both see the same evidence through noise of their own, the second through more."""
    labels = random.integers(0, 5, count)
    evidence = 3 * np.eye(5)[labels] + random.normal(size=(count, 5))
    return labels, *(evidence + each * random.normal(size=(count, 5)) for each in (0.4, 0.6))


def test_the_estimate_is_steadier_than_a_count_and_its_interval_holds():
    random = np.random.default_rng(0)
    labels, dense, pruned = two_models(200_000, random)
    truth = 100 * np.mean((dense.argmax(1) == labels) * 1 - (pruned.argmax(1) == labels))
    counted, estimate, error = np.array(
        [estimate_drop(*two_models(300, random)) for _ in range(100)]
    ).T
    assert np.mean((estimate - truth) ** 2) < 0.75 * np.mean((counted - truth) ** 2)
    assert np.mean(abs(estimate - truth) < 1.96 * error) > 0.88


def test_mere_confidence_is_no_loss_and_a_perfect_yardstick_gives_the_count():
    labels, dense, pruned = two_models(300, np.random.default_rng(0))
    assert estimate_drop(labels, dense, dense / 7)[:2] == pytest.approx((0, 0), abs=1e-3)
    agreement = estimate_drop(dense.argmax(1), dense, pruned)
    assert agreement.estimate == pytest.approx(agreement.counted, abs=0.1)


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
        judge(points, 1.0, None)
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


def test_a_loss_that_every_model_shows_is_noise_only_if_the_images_are_few():
    def drop_of(kept, _):
        return 2 + 10 * (kept < 0.03)

    assert 0.03 <= chosen_by_a_descent(drop_of, 1.1) < 0.05
    assert chosen_by_a_descent(drop_of, 0.2) is None


def test_luck_does_not_excuse_a_large_loss_on_a_few_dozen_images():
    assert chosen_by_a_descent(lambda *_: 3.5, 2.5) is None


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
