"""What a run gained over the model that it was given."""

from collections.abc import Iterator
from functools import partial

from prunery.runs.report.noise import claimed_speedup
from prunery.runs.report.rival import speed_words
from prunery.runs.report.steps import Call, Finding, Step
from prunery.runs.result import Result


def gain_findings(result: Result) -> Iterator[Finding]:
    claim = partial(
        claimed_speedup, result.latency_ms, result.speedup_intervals, "dense_onnxruntime"
    )
    if result.command == "prune":
        yield from _training(result)
        yield from _no_gain(result, claim("engine") or 1)
    ordinary = (claim("onnxruntime") if "onnxruntime" in result.latency_ms else None) or 1
    also = f" In ONNX Runtime it is {ordinary:.1f}x as fast." if ordinary > 1 else ""
    rival = "the dense model in ONNX Runtime"
    yield Finding(f"In the engine it {speed_words(claim('engine'), rival)}.{also}")


def _training(result: Result) -> Iterator[Finding]:
    more = sum(count for phase, count in result.epochs.items() if phase != "dense")
    if result.stage == "dense":
        reason = "The model fitted as it came, so nothing was pruned."
        if result.file_bytes < result.bytes_before:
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
