"""Whether a run kept its budget, how sure that is, and what to change if it did not."""

from collections.abc import Iterator

from scipy.special import ndtr

from prunery.reports.accuracy import Z95, change_interval
from prunery.reports.doubts import Doubt
from prunery.reports.summary import ms_text, size_text
from prunery.runs.result import Goal, Point, Result, Search
from prunery.timing.noise import claimed_speedup

SEEN = (
    "The model that you gave seems to have been trained on the validation images, which were held "
    "out of the training ones. A loss then reads as larger than it is, and a budget prunes too "
    "little. Give unseen images with --val, or spare half of the test images with --val-from-test."
)
LIMIT_FLAGS = {"speed": "--max-ms", "size": "--max-size"}


def limit_text(goal: str, amount: float) -> str:
    """Fine enough to tell a model that is just over a limit from the limit."""
    return f"{float(f'{amount:.4g}'):g} ms" if goal == "speed" else f"{amount:,.0f} bytes"


def fit_word(point: Point, max_drop: float | None) -> str:
    """`maybe` is for a loss that is over the budget, and was judged to be so only by noise."""
    if "fits" not in point:
        return ""
    if not point["fits"]:
        return "no"
    return "maybe" if max_drop is not None and point["drop"] > max_drop else "yes"


def found_nothing(result: Result) -> bool:
    """Whether an accuracy budget left only the dense model."""
    if result.goal:
        return bool(result.goal["points"]) and not result.goal["stages"]
    return bool(result.search and result.search["chosen"] is None)


def delivered_point(goal: Goal) -> Point | None:
    return next((p for p in goal["points"] if [p["name"]] == goal["stages"][-1:]), None)


def budget_doubts(result: Result) -> Iterator[Doubt]:
    if (result.search or result.goal) and not found_nothing(result):
        yield from _no_gain(result)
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


def _no_gain(result: Result) -> Iterator[Doubt]:
    speedup = claimed_speedup(
        result.latency_ms, result.speedup_intervals, "dense_onnxruntime", "engine"
    )
    int16 = "" if result.quantization else "--quantize int16, "
    advice = (
        f"Too little was removed to pay. Try {int16}a budget that removes more, or more --epochs."
    )
    if (speedup or 1) <= 1 and result.file_bytes >= result.dense_bytes:
        yield Doubt(advice, "bad", "Keep the dense model: this one is no faster and no smaller.")
    elif (speedup or 1) < 1 and result.goal and result.goal["name"] == "speed":
        yield Doubt(advice, "caution", "The model is smaller than the dense one, but slower.")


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
    def loss(point: Point) -> float:
        return max(point["drop"], point["judged_drop"])

    def excess(point: Point) -> float:
        pairs = (loss(point), goal["max_drop"]), (point["class_drop"], goal["max_class_drop"])
        return max(lost - most for lost, most in pairs if most is not None)

    closest = min(goal["points"], key=excess)
    worst = ""
    if goal["max_class_drop"] is not None:
        worst = f", and {closest['class_drop']:.1f} in its worst class"
    return Doubt(
        f"The closest is stages/{closest['name']}.prunery: {ms_text(closest['latency_ms'])} and "
        f"{size_text(closest['file_bytes'])}, for a loss of {loss(closest):.1f} points{worst}. "
        "Use that file, allow such a loss, or give more --epochs. model.prunery is not pruned.",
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
        f"From {goal['val_images']:,} validation images, its {result.measure} changed by an "
        f"estimated {-drop:+.1f} points, give or take {Z95 * point['drop_error']:.1f} "
        f"(counting right answers alone, {-point['counted_drop']:+.1f})"
    )
    if budget is None:
        yield Doubt(f"{reason}.")
        return
    chance = min(0.99, float(ndtr((budget - drop) / point["drop_error"])))
    yield Doubt(f"{reason}: about {chance:.0%} sure to be within --max-drop {budget:g}.")
    test_drop, least_test_drop = _test_drops(result)
    if fit_word(point, budget) == "maybe":
        borne_out = test_drop <= budget
        yield Doubt(
            "That estimate is over the budget, but the other models on the way suggest that the "
            f"excess is noise. The test images {'bear' if borne_out else 'do not bear'} that out. "
            "More validation images (--val) would settle it.",
            None if borne_out else "caution",
            f"The loss may be more than --max-drop {budget:g}.",
        )
    elif least_test_drop <= budget < test_drop:
        yield Doubt(
            f"On the test images it lost {test_drop:.2f} points, which is over the budget, but by "
            "no more than luck explains."
        )
    if least_test_drop > budget:
        yield Doubt(
            "The validation images understated the loss. The report lists the other models, which "
            "are kept in stages/: take a milder one, or give more validation images (--val).",
            "caution",
            f"On the test images the loss is surely more than --max-drop {budget:g}.",
        )
    elif all(fit_word(each, budget) == "yes" for each in goal["points"]):
        yield Doubt("Every model fitted, so more --epochs or a smaller --arch may go further.")


def _test_drops(result: Result) -> tuple[float, float]:
    """The points lost on the test images, and the fewest that their interval allows."""
    lost, gained = (sum(row[key] for row in result.by_class) for key in ("lost", "gained"))
    images = result.test_images
    return 100 * (lost - gained) / images, -change_interval(lost, gained, images)[1]


def _limits(result: Result, goal: Goal) -> Iterator[Doubt]:
    measures = {"speed": result.latency_ms["engine"], "size": result.file_bytes}
    given = {"speed": goal["max_ms"], "size": goal["max_size"]}
    limits = {name: most for name, most in given.items() if most is not None}
    point = delivered_point(goal)
    for name, most in limits.items():
        flag, measured = LIMIT_FLAGS[name], measures[name]
        takes, limit = f"It takes {limit_text(name, measured)}", f"{flag} {limit_text(name, most)}"
        if measured <= most:
            yield Doubt(f"{takes}, within {limit}.")
            continue
        advice = smaller_advice(name)
        # With no point, the model was left whole because it was timed within the limit.
        if name == "speed" and (not point or point["latency_ms"] <= most):
            advice = (
                "It was within the limit just before, so the machine may be busy: "
                "time it again with `prunery bench`."
            )
        reason = f"{takes}, {measured / most - 1:.1%} over {limit}. {advice}"
        yield Doubt(reason, "bad", f"The model is over {limit}.")
    if not goal["stages"]:
        yield Doubt("The model fitted as it came, so nothing was pruned.")
    elif limits and _test_drops(result)[1] > 0:
        flags = " or ".join(LIMIT_FLAGS[name] for name in limits)
        yield Doubt(f"To lose less, give more --epochs, or raise {flags}.")


def smaller_advice(goal: str) -> str:
    also = " or --image-size" if goal == "speed" else ""
    return f"Raise {LIMIT_FLAGS[goal]}, or choose a smaller --arch{also}."


def _longer_training(result: Result) -> Iterator[Doubt]:
    more = sum(count for phase, count in result.epochs.items() if phase != "dense")
    if result.dense_test_accuracy is None or result.unlabelled or not more:
        return
    trained = f"It trained for {more} more epoch{'s' * (more > 1)} than the dense model"
    if result.test_accuracy > result.dense_test_accuracy:
        yield Doubt(f"{trained}, so do not credit the gain to pruning.")
    elif "dense" in result.epochs:
        yield Doubt(f"{trained}, which might have gained from them too.")
