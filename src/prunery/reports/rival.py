"""A model against the dense one as int8: who wins, and what to try."""

from prunery.runs.result import Result, score_words
from prunery.timing.noise import claimed_speedup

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


def advice(is_int16: bool, is_narrowed: bool = False) -> str:
    if is_narrowed:
        return (
            "Try this model as int8 too (`prunery export --quantize int8`), or keep fewer filters."
        )
    first = "" if is_int16 else "int16 (--quantize int16, or `prunery quantize`), or "
    return f"Try {first}removing more weights. `prunery export --quantize int8` writes the rival."


def against_int8(result: Result) -> tuple[str | None, list[str]]:
    """A headline if this model has nothing over int8, and the reasons."""
    if result.int8_file_bytes is None or result.int8_test_accuracy is None:
        why = result.int8_error
        return None, [f"Dense int8 is not measured. {why}"] if why else []
    speedup = claimed_speedup(
        result.latency_ms, result.speedup_intervals, "dense_onnxruntime_int8", "engine"
    )
    reasons = [f"In the engine it {speed_words(speedup, 'the dense model as int8')}."]
    if wins := int8_wins(speedup, result.file_bytes, result.int8_file_bytes):
        is_int16 = bool(result.quantization and result.quantization["number"] == "int16")
        scores = score_words(result.int8_test_accuracy, result.unlabelled)
        reasons.append(
            f"Dense int8 wins on {wins}, and {scores}. "
            + advice(is_int16, result.filters is not None)
        )
    as_good = result.int8_test_accuracy >= result.test_accuracy - _POINTS
    if result.recipe and as_good and "size" in wins and (speedup or 1) <= 1:
        return "The dense model as int8 is smaller, and this one is not measurably faster.", reasons
    return None, reasons
