"""A model against the dense one as int8."""

from collections.abc import Iterator

from prunery.runs.report.noise import claimed_speedup
from prunery.runs.report.steps import Call, Finding, Step
from prunery.runs.result import Result, score_words

# Past this, a user would not take int8 in this model's place.
_POINTS = 1.0


def speed_words(speedup: float | None, rival: str) -> str:
    if speedup is None:
        return f"is no faster or slower than {rival}, within the timing's noise"
    if speedup < 1:
        return f"is {1 / speedup:.1f}x slower than {rival}"
    return f"runs {speedup:.1f}x as fast as {rival}"


def int8_wins(speedup: float | None, file_bytes: int, int8_bytes: int) -> str:
    wins = {"time": (speedup or 1) < 1, "size": int8_bytes < file_bytes}
    return " and ".join(what for what in wins if wins[what])


def beaten_by_int8(result: Result) -> Iterator[Finding]:
    """If int8 is as good, and wins on what the run was for."""
    if not result.recipe or result.int8_file_bytes is None or result.int8_test_accuracy is None:
        return
    as_good = result.int8_test_accuracy >= result.test_accuracy - _POINTS
    speedup, goal = _speedup(result) or 1, result.goal
    if result.int8_file_bytes < result.file_bytes and speedup <= 1:
        wins = "smaller and no slower"
    elif speedup < 1 and goal and goal["name"] == "speed" and goal["max_size"] is None:
        wins = "faster"
    else:
        return
    if as_good:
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
    speedup = _speedup(result)
    yield f"In the engine it {speed_words(speedup, 'the dense model as int8')}."
    if wins := int8_wins(speedup, result.file_bytes, result.int8_file_bytes):
        scores = score_words(result.int8_test_accuracy, result.unlabelled)
        yield f"Dense int8 wins on {wins}, and {scores}."


def _speedup(result: Result) -> float | None:
    intervals = result.speedup_intervals
    return claimed_speedup(result.latency_ms, intervals, "dense_onnxruntime_int8", "engine")
