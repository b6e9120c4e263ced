"""What a run gained over its baselines: the model that it was given, and that model as int8."""

from collections.abc import Iterator
from functools import partial

from prunery.runs.report.findings import Call, Finding, Step
from prunery.runs.report.noise import claimed_speedup
from prunery.runs.report.summary import int8_is_as_good, int8_leads, int8_words, speed_words
from prunery.runs.result import Result


def gain_findings(result: Result) -> Iterator[Finding]:
    claim = partial(_speedup, result, "dense_onnxruntime")
    if result.command == "prune":
        yield from _no_gain(result, claim("engine") or 1)
    ordinary = (claim("onnxruntime") if "onnxruntime" in result.latency_ms else None) or 1
    also = f" In ONNX Runtime it is {ordinary:.1f}x as fast." if ordinary > 1 else ""
    baseline = "the dense model in ONNX Runtime"
    yield Finding(f"In the engine it {speed_words(claim('engine'), baseline)}.{also}")


def training_findings(result: Result) -> Iterator[Finding]:
    more = sum(count for phase, count in result.epochs.items() if phase != "dense")
    if result.stage == "dense":
        reason = "The model fitted as it came, so nothing was pruned."
        if result.file_bytes < result.bytes_before or result.limits.target:
            yield Finding(reason, Call.SHIP_WITH_CARE, "the model fits with nothing pruned.")
        else:
            headline = "this run gained nothing over the model that it was given."
            yield Finding(reason, Call.STOP, headline, Step("Keep that one, which fits already."))
    elif not more:
        yield Finding(
            "No trained candidate was within the budget, so this is the dense model with its least "
            "useful weights cut.",
            Call.SHIP_WITH_CARE,
            "the model is within the budget, but only lightly pruned.",
        )
    elif result.dense_test_accuracy is not None and not result.unlabelled:
        trained = f"It trained for {more} more epoch{'s' * (more > 1)} than the dense model"
        if result.test_accuracy > result.dense_test_accuracy:
            yield Finding(f"{trained}, so the gain is not pruning's.")
        elif "dense" in result.epochs:
            yield Finding(f"{trained}, which might have gained from them too.")


def _no_gain(result: Result, speedup: float) -> Iterator[Finding]:
    step = Step("Prune for longer, so that more can go.", "again", longer=("epochs",))
    if not result.quantization:
        step = Step("Deliver it in int16.", "again", {"quantize": "int16"})
    elif not result.limits.on_accuracy:
        step = Step("Keep the dense model, or ask for more to be removed.")
    reason = "Too little was removed to pay."
    if speedup <= 1 and result.file_bytes >= result.bytes_before:
        yield Finding(reason, Call.STOP, "the model is no faster and no smaller than before.", step)
    elif (
        speedup < 1 and result.goal and result.goal["name"] == "speed" and not result.goal["max_ms"]
    ):
        yield Finding(
            reason, Call.STOP, "the model is smaller than the dense one, but slower.", step
        )


def beaten_by_int8(result: Result) -> Iterator[Finding]:
    """If int8 is as good, and wins on what the run was for."""
    if not result.recipe or result.int8_file_bytes is None or result.int8_test_accuracy is None:
        return
    speedup, goal = _speedup(result, "dense_onnxruntime_int8") or 1, result.goal
    if result.int8_file_bytes < result.file_bytes and speedup <= 1:
        wins = "smaller and no slower"
    elif speedup < 1 and goal and goal["name"] == "speed" and goal["max_size"] is None:
        wins = "faster"
    else:
        return
    if int8_is_as_good(result.int8_test_accuracy, result.test_accuracy):
        yield Finding(
            list(int8_reasons(result))[-1],
            Call.SHIP_WITH_CARE,
            f"the dense model as int8, not this one. It is as good, and {wins}.",
            Step("Export the dense model as int8.", "int8"),
        )


def int8_reasons(result: Result) -> Iterator[str]:
    if result.int8_file_bytes is None or result.int8_test_accuracy is None:
        if result.int8_error:
            yield f"Dense int8 is not measured. {result.int8_error}"
        return
    speedup = _speedup(result, "dense_onnxruntime_int8")
    yield f"In the engine it {speed_words(speedup, 'the dense model as int8')}."
    if leads := int8_leads(speedup, result.file_bytes, result.int8_file_bytes):
        yield int8_words(leads, result.int8_test_accuracy, result.test_accuracy, result.unlabelled)


def _speedup(result: Result, baseline: str, name: str = "engine") -> float | None:
    return claimed_speedup(result.latency_ms, result.speedup_intervals, baseline, name)
