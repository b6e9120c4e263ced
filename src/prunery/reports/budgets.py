"""Whether a run kept its budget, how sure that is, and what to change if it did not."""

from collections.abc import Iterator

from scipy.special import ndtr

from prunery.reports.accuracy import Z95, change_interval
from prunery.reports.doubts import Doubt
from prunery.reports.summary import ms_text, size_text
from prunery.runs.result import Goal, Point, Result, Search

SEEN = (
    "The model that you gave seems to have been trained on the validation images, which were held "
    "out of the training ones. A loss then reads as larger than it is, and a budget prunes too "
    "little. Give unseen images with --val, or spare half of the test images with --val-from-test."
)


def found_nothing(result: Result) -> bool:
    """Whether an accuracy budget left only the dense model."""
    if result.goal:
        return bool(result.goal["points"]) and not result.goal["stages"]
    return bool(result.search and result.search["chosen"] is None)


def delivered_point(goal: Goal) -> Point | None:
    return next((p for p in goal["points"] if [p["name"]] == goal["stages"][-1:]), None)


def budget_doubts(result: Result) -> Iterator[Doubt]:
    if result.search:
        yield _search(result.search)
    elif result.goal and found_nothing(result):
        yield _nothing_fits(result.goal)
    elif result.goal:
        yield from _accuracy_budget(result, result.goal)
        yield from _limits(result, result.goal)
    if result.val_was_seen:
        yield Doubt(SEEN)
    yield from _longer_training(result)


def _search(search: Search) -> Doubt:
    name, trials = search["setting"], search["trials"]
    if search["chosen"] is not None:
        return Doubt(
            f"Of {len(trials)} models tried, {name} {search['chosen']} "
            "is the smallest within the budget on the validation images."
        )
    reason = "The start is already as sparse as a search goes."
    if trials:
        closest = min(trials, key=lambda trial: trial["drop"])
        reason = (
            f"The closest was {name} {closest['amount']}, which lost {closest['drop']:.1f} points, "
            f"and {closest['class_drop']:.1f} in its worst class. Allow that much, give more "
            "--epochs, or try --for speed, which judges a loss by a steadier signal than a count."
        )
    return Doubt(reason, "bad", "No pruned model fits the budget, so there is no result.")


def _nothing_fits(goal: Goal) -> Doubt:
    closest = min(goal["points"], key=lambda point: point["drop"])
    worst = ""
    if goal["max_class_drop"] is not None:
        worst = f", and {closest['class_drop']:.1f} in its worst class"
    return Doubt(
        f"The closest is stages/{closest['name']}.prunery: {ms_text(closest['latency_ms'])} and "
        f"{size_text(closest['file_bytes'])}, for a loss of {closest['drop']:.1f} points{worst}. "
        "Take that, allow that much, or give more --epochs. model.prunery is not pruned.",
        "bad",
        "No pruned model fits the budget, so there is no result.",
    )


def _accuracy_budget(result: Result, goal: Goal) -> Iterator[Doubt]:
    point, budget = delivered_point(goal), goal["max_drop"]
    if not point or "judged_drop" not in point:
        return
    best, drop = "fastest" if goal["name"] == "speed" else "smallest", point["drop"]
    reason = (
        f"Of {len(goal['points'])} models on the way down, this is the {best} judged to fit. "
        f"On {goal['val_images']:,} validation images its change is put at {-drop:+.1f} points, "
        f"give or take {Z95 * point['drop_error']:.1f} (by a count, {-point['counted_drop']:+.1f})"
    )
    if budget is None:
        yield Doubt(f"{reason}.")
        return
    chance = min(0.99, float(ndtr((budget - drop) / point["drop_error"])))
    yield Doubt(f"{reason}: about {chance:.0%} sure to be within --max-drop {budget:g}.")
    lost, gained = (sum(row[key] for row in result.by_class) for key in ("lost", "gained"))
    if drop > budget:
        borne_out = 100 * (lost - gained) / result.test_images <= budget
        yield Doubt(
            "The other models lost about as much or more, so the excess was taken for noise. "
            f"The test images {'bear' if borne_out else 'do not bear'} that out. "
            "More validation images (--val) would settle it.",
            None if borne_out else "caution",
            f"The loss may be more than --max-drop {budget:g}.",
        )
    if all(each["fits"] for each in goal["points"]):
        yield Doubt("Every one fitted, so more --epochs or a smaller --arch may go further.")
    if -change_interval(lost, gained, result.test_images)[1] > budget:
        yield Doubt(
            "The validation images were too kind. A milder model is in stages/, if the report "
            "shows one.",
            "caution",
            f"On the test images the loss is surely more than --max-drop {budget:g}.",
        )


def _limits(result: Result, goal: Goal) -> Iterator[Doubt]:
    limits = (
        ("--max-ms", goal["max_ms"], result.latency_ms["engine"], ms_text),
        ("--max-size", goal["max_size"], result.file_bytes, size_text),
    )
    point = delivered_point(goal)
    for flag, most, measured, text in limits:
        if most is None:
            continue
        if measured <= most:
            yield Doubt(f"It takes {text(measured)}, within {flag} {text(most)}.")
            continue
        advice = f"Raise {flag}, or choose a smaller --arch or --image-size."
        if flag == "--max-ms" and point and point["latency_ms"] <= most:
            advice = (
                f"It took {ms_text(point['latency_ms'])} just before, so the machine may be busy: "
                "time it again with `prunery bench`."
            )
        over = f"The model is over {flag} {text(most)}."
        yield Doubt(f"The closest model takes {text(measured)}. {advice}", "bad", over)
    if not goal["stages"]:
        yield Doubt("The model fitted as it came, so nothing was pruned.")


def _longer_training(result: Result) -> Iterator[Doubt]:
    more = sum(count for phase, count in result.epochs.items() if phase != "dense")
    if result.dense_test_accuracy is None or result.unlabelled or not more:
        return
    trained = f"It trained for {more} more epoch{'s' * (more > 1)} than the dense model"
    if result.test_accuracy > result.dense_test_accuracy:
        yield Doubt(f"{trained}, so do not credit the gain to pruning.")
    elif "dense" in result.epochs:
        yield Doubt(f"{trained}, which might have gained from them too.")
