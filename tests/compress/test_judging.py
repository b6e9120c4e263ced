"""The way that a descent takes, and what a search picks, on made-up models."""

import pytest

from prunery.compress.search.descent import next_target, step_epochs
from prunery.compress.search.loop import pick
from prunery.runs.limits import Limits

A_POINT = Limits(max_drop=1.0)


def chosen_by_a_descent(drop_of, error):
    """`drop_of` takes the cost kept and how many steps have trained the model."""
    tried, trained = [], {None: 0}
    for number in range(5):
        if not (step := next_target(tried, A_POINT, 1.0, 4 - number)):
            break
        trained[number] = trained[step.start] + 1
        drop = drop_of(step.kept, trained[number])
        tried.append(
            {
                "name": number,
                "cost_kept": step.kept,
                "drop": drop,
                "drop_error": error,
                "class_drop": 0,
            }
        )
        tried[-1]["fits"] = A_POINT.allow(tried[-1])
    return min((each["cost_kept"] for each in tried if each["fits"]), default=None)


def test_of_two_steps_at_one_cost_the_better_is_delivered():
    steps = [(0.2, 0.0, True), (0.1, 0.9, True), (0.1001, 0.4, True), (0.05, 3.0, False)]
    tried = [{"cost_kept": kept, "drop": drop, "fits": fits} for kept, drop, fits in steps]
    assert pick(tried, A_POINT) is tried[2]
    assert pick(tried[3:], A_POINT) is None


def test_within_a_size_the_most_accurate_sound_model_is_picked_or_else_the_last():
    models = [{"file_bytes": size, "drop": drop} for size, drop in [(9, 0), (5, 2), (4, 1), (3, 4)]]
    assert pick(models, Limits(max_size=5)) is models[2]
    assert pick(models, Limits(max_size=2)) is models[3]
    models[2]["fault"] = "It is far off."
    assert pick(models, Limits(max_size=5)) is models[1]


@pytest.mark.parametrize("edge", [0.6, 0.3, 0.12, 0.05, 0.02])
def test_a_descent_ends_just_inside_the_budget(edge):
    kept = chosen_by_a_descent(lambda kept, _: (edge / kept) ** 2, 0.1)
    assert 0.95 * edge <= kept <= 1.5 * edge


@pytest.mark.parametrize("error", [0.2, 1.1, 2.5])
@pytest.mark.parametrize("drop", [1.01, 2.4, 3.5])
def test_noise_excuses_no_loss(drop, error):
    assert chosen_by_a_descent(lambda *_: drop, error) is None


def test_a_loss_from_too_little_training_does_not_turn_the_descent_back():
    kept = chosen_by_a_descent(lambda kept, steps: 4 / steps**2 + 10 * (kept < 0.03), 0.3)
    assert kept < 0.05


@pytest.mark.parametrize("images", [10, 2200, 5000, 45_000])
def test_the_steps_take_at_most_twice_the_epochs(images):
    for epochs in range(1, 300):
        plan = step_epochs(epochs, images)
        assert min(plan) >= 1
        assert sum(plan) <= 2 * epochs


def test_the_later_steps_are_fewer_and_longer_on_a_small_dataset():
    assert step_epochs(8, 45_000) == [2, 6, 2, 2, 2]
    assert step_epochs(8, 5000) == [2, 6, 3, 3]
    assert step_epochs(8, 2200) == [2, 6, 6]
    assert all((plan := step_epochs(n, 45_000))[1] == max(plan) for n in range(1, 300))
