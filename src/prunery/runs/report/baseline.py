"""A run of `fit` beside its baseline: the table, and what it means."""

from collections.abc import Iterator

from prunery.runs.report.accuracy import Change, balanced_accuracy, class_scores, score_interval
from prunery.runs.report.findings import MORE_MINUTES, Call, Finding, Step, score_new_images
from prunery.runs.report.noise import claimed_speedup
from prunery.runs.report.summary import Row, file_row, speed_words, time_row
from prunery.runs.result import Result

# In points. Against the baseline, the loss that must be ruled out; under a limit, a heavy one.
_SLIGHT_LOSS, _HEAVY_LOSS = 3.0, 10.0
_VAGUE_SCORE = 7.0


def _runtime(result: Result) -> str:
    return "dense_onnxruntime" + "_int8" * (result.baseline_number == "int8")


def baseline_table(result: Result) -> tuple[Row, list[Row]]:
    scores = result.baseline_test_accuracy or 0, result.test_accuracy
    shown = [
        "{:.1f}% ({:.1f} to {:.1f})".format(s, *score_interval(s, result.test_images))
        for s in scores
    ]
    change = f"{scores[1] - scores[0]:+.1f} points"
    columns = "dense_correct", "correct"
    before, after = (balanced_accuracy(result.by_class, each) for each in columns)
    (their_worst, theirs), (our_worst, ours) = (
        min(class_scores(result.by_class, each).items(), key=lambda pair: pair[1])
        for each in columns
    )
    # Only its float32 answers are kept by class.
    kind = " in float32" * (result.baseline_number == "int8")
    return ("", f"Baseline, {result.baseline_number}", "This model, int16", "Change"), [
        ("Test accuracy (95% interval)", shown[0], shown[1], change),
        (
            "Average of the classes",
            f"{before:.1f}%{kind}",
            f"{after:.1f}%",
            f"{after - before:+.1f} points",
        ),
        ("Worst class", f"{theirs:.0f}%{kind}, {their_worst}", f"{ours:.0f}%, {our_worst}", ""),
        time_row(result, "Time for a photo", _runtime(result), "engine"),
        file_row(result.baseline_file_bytes or 0, result.file_bytes),
        ("Photos are scaled to", "128 pixels", f"{result.input_shape[-1]} pixels", ""),
    ]


def missed_accuracy(result: Result) -> Iterator[Finding]:
    least = result.limits.min_accuracy or 0
    if result.fit and not result.fit["against_baseline"] and result.val_accuracy < least - 1e-9:
        within = " within the other limits" * bool(result.limits.on_cost)
        yield Finding(
            f"The nearest that it came is {result.val_accuracy:.1f}% in validation, with "
            f"stages/{result.stage}.prunery.",
            Call.STOP,
            f"no model reaches --min-accuracy {least:g}{within}.",
            MORE_MINUTES,
        )


def baseline_findings(result: Result) -> Iterator[Finding]:
    assert result.fit and result.goal
    yield _accuracy(result, result.fit["against_baseline"])
    speedup = claimed_speedup(
        result.latency_ms, result.speedup_intervals, _runtime(result), "engine"
    )
    reason = f"In the engine it {speed_words(speedup, 'the baseline')}."
    if result.fit["against_baseline"] and (speedup or 1) <= 1:
        yield Finding(
            reason, Call.SHIP_WITH_CARE, "it is no faster than the baseline.", MORE_MINUTES
        )
    elif not result.limits.target:
        yield Finding(reason)
    if (count := len(result.candidates)) > 1:
        yield Finding(
            f"{result.goal['val_images']:,} validation photos chose it from {count} models, which "
            f"flatters its {result.val_accuracy:.1f}% there. Test photos chose nothing."
        )
    else:
        reason = "There was time only for the baseline, so this is its weights in int16."
        yield Finding(
            reason, Call.SHIP_WITH_CARE, "it is only the baseline, in int16.", MORE_MINUTES
        )
    if taught := result.fit["taught_images"]:
        yield Finding(f"It also learnt from {taught:,} photos that a teacher labelled.")
    if result.fit["stopped"]:
        yield Finding("The search was stopped early. The same command goes on with it.")


def _accuracy(result: Result, against_baseline: bool) -> Finding:
    change, score, photos = Change.of(result.by_class), result.test_accuracy, result.test_images
    low, high = score_interval(score, photos)
    reason = (
        f"On {photos:,} test photos it is {0 - change.drop:+.1f} points from the float32 "
        f"baseline (95% interval {-change.most:+.1f} to {-change.least:+.1f})."
    )
    baseline = "float32 baseline" if result.baseline_number == "int8" else "baseline"
    scores = f"it scores {score:.1f}%, and the {baseline} {result.dense_test_accuracy:.1f}%"
    least = None if against_baseline else result.limits.min_accuracy
    # More minutes would look for a cheaper model, since validation is content with this one.
    step = Step("Check the labels, and add photos of the classes that it gets wrong.")
    if high < 50:
        return Finding(
            reason, Call.STOP, f"at {score:.1f}%, the model is wrong more often than right.", step
        )
    if least and high < least:
        return Finding(
            reason,
            Call.STOP,
            f"it scores {score:.1f}% on the test photos, surely under {least:g}.",
            step,
        )
    if against_baseline and change.least > 0:
        step = Step(
            "Ask for a larger model.",
            "again",
            {"max_ms": float(f"{(result.baseline_latency_ms or 0) / 2:.2g}")},
        )
        return Finding(reason, Call.STOP, f"{scores}, which is surely more.", step)
    if score - low > _VAGUE_SCORE:
        return Finding(
            reason,
            Call.MEASURE,
            f"{scores}, but on only {photos:,} test photos.",
            score_new_images(),
        )
    if least and score < least:
        headline = f"it scores {score:.1f}% in the test, and may not reach {least:g}."
        return Finding(reason, Call.MEASURE, headline, score_new_images())
    if against_baseline and change.drop > 0 and change.most > _SLIGHT_LOSS:
        step = score_new_images(change.images_to_tell(_SLIGHT_LOSS))
        return Finding(
            reason, Call.MEASURE, f"{scores}; it may be {change.most:.1f} points behind.", step
        )
    return Finding(
        reason, Call.SHIP_WITH_CARE if change.drop > _HEAVY_LOSS else Call.SHIP, f"{scores}."
    )
