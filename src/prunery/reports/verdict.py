"""What a run's figures mean, in plain words."""

from functools import partial

from prunery.errors import name_some
from prunery.reports.accuracy import change_interval, class_drop, classes_that_paid, wilson_interval
from prunery.reports.agreement import judge_agreement
from prunery.reports.budgets import budget_doubts, found_nothing
from prunery.reports.doubts import doubts
from prunery.reports.quantization import quantization_reasons
from prunery.reports.rival import against_int8, speed_words
from prunery.runs.result import Result, Verdict
from prunery.timing.noise import claimed_speedup

_WIDE_INTERVAL = 3.0
_HEAVY_LOSS = 10.0
_LEVELS = ("good", "caution", "bad")


def verdict(result: Result) -> Verdict:
    """A `level` (good, caution or bad), a `headline`, and the `reasons` for it."""
    level, headline, reasons = (judge_agreement if result.unlabelled else _accuracy)(result)
    if unpruned := found_nothing(result):
        reasons = []
    for doubt in doubts(result):
        reasons.append(doubt.reason)
        if doubt.level and _LEVELS.index(doubt.level) > _LEVELS.index(level):
            level, headline = doubt.level, doubt.headline
    if result.at_chance or result.ignores_input:
        level, headline = "bad", "Do not ship: the model is no better than chance."
    if result.ignores_input:
        empty = name_some(layer["name"] for layer in result.layers if not layer["nonzero"])
        reasons.append(
            f"No path is left from the image to the answer. Empty layers: {empty or 'none'}."
        )
    if result.dense_start and not result.dense_start["verified"]:
        if level == "good":
            level, headline = "caution", "The dense start was no better than chance."
        reasons.append("The dense model was at chance in validation, so it is no fair yardstick.")
    for doubt in budget_doubts(result):
        reasons.append(doubt.reason)
        # A missed budget outranks a loss of accuracy, but not a model that must not ship.
        if doubt.level and (level != "bad" or unpruned):
            level, headline = doubt.level, doubt.headline
    if unpruned:
        return {"level": level, "headline": headline, "reasons": reasons}
    if filters := result.filters:
        reasons.append(
            f"Asked to keep {filters['asked']:.0%} of the filters; with rounded widths "
            f"{filters['achieved']:.1%} are kept."
        )
    if result.quantization:
        reasons += quantization_reasons(result.quantization, result.unlabelled)
        if result.quantization["number"] != "int16" and level == "good":
            level, headline = "caution", "The model stays float32, since int16 lost too much."
    beaten, rivalry = against_int8(result)
    if beaten and level == "good":
        level, headline = "caution", beaten
    return {"level": level, "headline": headline, "reasons": [*reasons, _speed(result), *rivalry]}


def _accuracy(result: Result) -> tuple[str, str, list[str]]:
    table, images, after = result.by_class, result.test_images, result.test_accuracy
    if result.dense_test_accuracy is None:
        low, high = wilson_interval(sum(row["correct"] for row in table), images)
        reason = f"The 95% interval on {images:,} test images is {low:.1f} to {high:.1f}%."
        return "good", f"The model scores {after:.2f}%.", [reason]
    change = after - result.dense_test_accuracy
    lost, gained = sum(row["lost"] for row in table), sum(row["gained"] for row in table)
    low, high = change_interval(lost, gained, images)
    reasons = [
        f"Accuracy changed by {change:+.2f} points on {images:,} test images "
        f"(95% interval {low:+.1f} to {high:+.1f})."
    ]
    paid = classes_that_paid(table)
    if paid:
        named = name_some(f"{row['name']} ({-class_drop(row):+.1f})" for row in paid)
        reasons.append(f"These classes lost more than luck explains: {named}.")
    if absent := [row["name"] for row in table if not row["images"]]:
        reasons.append(f"Not in the test images, so not judged: {name_some(absent)}.")
    if high < -_HEAVY_LOSS:
        advice = "Remove less, train for longer, or set a budget with --max-drop."
        return "bad", f"Pruning cost {-change:.1f} points. {advice}", reasons
    if high < 0:
        cost = f"Pruning cost {-change:.1f} points{', and more in some classes' if paid else ''}."
        return "caution", f"{cost} Ship it if you can spare them.", reasons
    if low < -_WIDE_INTERVAL:
        doubt = f"Too few test images to rule out a loss of {-low:.0f} points."
        if change < 0:
            doubt += f" It lost {-change:.1f} here, but the test set is too small to tell."
        return "caution", f"{doubt}{' Some classes surely lost.' if paid else ''}", reasons
    if paid:
        return "caution", "No overall loss shows, but some classes paid for it.", reasons
    tested = " that was tested" if absent else ""
    return "good", f"No loss of accuracy shows, overall or in any class{tested}.", reasons


def _speed(result: Result) -> str:
    claim = partial(
        claimed_speedup, result.latency_ms, result.speedup_intervals, "dense_onnxruntime"
    )
    ordinary = (claim("onnxruntime") if "onnxruntime" in result.latency_ms else None) or 1
    also = f" In ONNX Runtime it is {ordinary:.1f}x as fast." if ordinary > 1 else ""
    rival = "the dense model in ONNX Runtime"
    return f"In the engine it {speed_words(claim('engine'), rival)}.{also}"
