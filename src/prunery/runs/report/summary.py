"""Sizes, times and scores as tables and in words: a run's, and those of `bench`."""

import shlex
from collections.abc import Iterator
from typing import Any

from prunery.runs.limits import Limits
from prunery.runs.report.noise import claimed_speedup, is_unsteady
from prunery.runs.result import Candidate, Quantization, Result, metric, score_words
from prunery_runtime.errors import name_some

Row = tuple[str, str, str, str]
_UNSTEADY = "The times varied widely: run `prunery bench` when the machine is quiet."
_RUNTIMES = {
    "dense_onnxruntime": "Dense, ONNX Runtime",
    "dense_openvino": "Dense, OpenVINO",
    "dense_onnxruntime_int8": "Dense int8, ONNX Runtime",
    "dense_openvino_int8": "Dense int8, OpenVINO",
    "onnxruntime": "This model, ONNX Runtime",
    "engine": "This model, prunery engine",
}
# The other rows are the same models in another runtime.
_SCORED = ("dense_onnxruntime", "dense_onnxruntime_int8", "engine")
# Past this, a user would not take int8 in this model's place.
_AS_GOOD_POINTS = 1.0


def size_text(count: float) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} KB"


def ms_text(ms: float) -> str:
    return f"{ms:.3f} ms" if ms < 1 else f"{ms:.2f} ms"


def estimate_text(ms: float) -> str:
    return f"about {float(f'{ms:.2g}'):,g} ms"


def costs_text(candidate: Candidate) -> str:
    if "ram_bytes" not in candidate:
        return f"{ms_text(candidate['latency_ms'])} and {size_text(candidate['file_bytes'])}"
    ram, flash = size_text(candidate["ram_bytes"]), size_text(candidate["flash_bytes"])
    return f"{estimate_text(candidate['latency_ms'])}, {ram} of RAM and {flash} of flash"


def aim_text(limits: Limits) -> str:
    words = {"size": "", "ram": " of RAM", "flash": " of flash"}
    return " and ".join(
        ms_text(most) if goal == "speed" else size_text(most) + words[goal]
        for goal, most in limits.on_cost.items()
    )


def _ratio(ratio: float, more: str, less: str) -> str:
    text = f"{ratio:.1f}x {more}" if ratio >= 1 else f"{1 / ratio:.1f}x {less}"
    return "about the same" if text.startswith("1.0x") else text


def accuracy_row(before: float | None, after: float, metric: str) -> Row:
    if before is None:
        return f"Test {metric}", "-", f"{after:.2f}%", ""
    return f"Test {metric}", f"{before:.2f}%", f"{after:.2f}%", f"{after - before:+.2f} points"


def file_row(before: int, after: int) -> Row:
    return "File", size_text(before), size_text(after), _ratio(before / after, "smaller", "larger")


def _before_and_after(result: Result) -> list[Row]:
    before = result.given_nonzero_weights or result.prunable_weights
    removed = 1 - result.nonzero_weights / before
    rows = [
        accuracy_row(result.dense_test_accuracy, result.test_accuracy, result.metric),
        (
            "Weights",
            f"{before:,}",
            f"{result.nonzero_weights:,}",
            f"{abs(removed):.2%} {'removed' if removed >= 0 else 'added'}",
        ),
        file_row(result.bytes_before, result.file_bytes),
        (
            "Multiplications",
            f"{result.dense_macs:,}",
            f"{result.macs:,}",
            f"{1 - result.macs / result.dense_macs:.1%} fewer",
        ),
    ]
    if result.quantization and result.quantization["number"] == "int16":
        rows.append(("Numbers", "float32", "int16", ""))
    labels = {"engine": "Time, engine", "onnxruntime": "Time, ONNX Runtime"}
    timed = [name for name in labels if name in result.latency_ms]
    return rows + [time_row(result, labels[name], "dense_onnxruntime", name) for name in timed]


def time_row(result: Result, label: str, baseline: str, name: str) -> Row:
    latency = result.latency_ms
    ratio = claimed_speedup(latency, result.speedup_intervals, baseline, name)
    change = _ratio(ratio, "faster", "slower") if ratio else "within noise"
    return label, ms_text(latency[baseline]), ms_text(latency[name]), change


def tables(result: Result) -> list[tuple[Row, list[Row]]]:
    """Each one's header and rows."""
    found = [(("", "Before", "After", "Change"), _before_and_after(result))]
    if result.int8_file_bytes is not None and not result.limits.target:
        rows = [
            accuracy_row(result.int8_test_accuracy, result.test_accuracy, result.metric),
            file_row(result.int8_file_bytes, result.file_bytes),
            time_row(result, "Time", "dense_onnxruntime_int8", "engine"),
        ]
        found.append((("", "Dense int8", "After", "Change"), rows))
    return found


def table_note(result: Result) -> str:
    unsteady = is_unsteady(result.speedup_intervals)
    times = "The times that are not the board's" if result.limits.target else "Times"
    columns = "Before is the dense model, in ONNX Runtime, and After is this run's. "
    return (
        f"{'' if result.fit else columns}{times} are for one image on one core of "
        f"{result.processor}.{f' {_UNSTEADY}' if unsteady else ''}"
    )


def speed_words(speedup: float | None, baseline: str) -> str:
    if speedup is None:
        return f"is no faster or slower than {baseline}, within the timing's noise"
    if speedup < 1:
        return f"is {1 / speedup:.1f}x slower than {baseline}"
    return f"runs {speedup:.1f}x as fast as {baseline}"


def int8_is_as_good(int8_accuracy: float, accuracy: float) -> bool:
    return int8_accuracy >= accuracy - _AS_GOOD_POINTS


def int8_leads(speedup: float | None, file_bytes: int, int8_bytes: int) -> str:
    leads = {"faster": (speedup or 1) < 1, "smaller": int8_bytes < file_bytes}
    return " and ".join(what for what in leads if leads[what])


def int8_words(leads: str, int8_accuracy: float, accuracy: float, unlabelled: bool | None) -> str:
    """A lead in time or size is worth nothing to a model that has lost its accuracy."""
    scores = score_words(int8_accuracy, unlabelled)
    if int8_is_as_good(int8_accuracy, accuracy):
        return f"Dense int8 is {leads}, and {scores}."
    return f"Dense int8 is {leads}, but it is no substitute: it {scores}, against {accuracy:.2f}%."


def quantization_reasons(facts: Quantization, unlabelled: bool | None = None) -> list[str]:
    scores = (
        f"{score_words(facts['int16_val_accuracy'], unlabelled)} on {facts['val_images']:,} "
        f"validation images, against {facts['float_val_accuracy']:.2f}% in float32"
    )
    kept = (
        ("have 16-bit weights", facts["weights_16bit"]),
        ("compute in float32", facts["in_float32"]),
    )
    return [
        f"In int16 it {scores}.",
        *(
            f"To hold its {metric(unlabelled)}, these layers {how}: {name_some(n)}."
            for how, n in kept
            if n
        ),
    ]


def bench_rows(found: dict[str, Any]) -> Iterator[Row]:
    for name, ms in found["latency_ms"].items():
        size = found["int8_file_bytes" if name.endswith("int8") else "dense_bytes"]
        size = {"engine": found["file_bytes"], "onnxruntime": None}.get(name, size)
        accuracy = found["accuracy"].get(name)
        missing = "not measured" if name in _SCORED else "-"
        scored = missing if accuracy is None else f"{accuracy:.2f}%"
        yield _RUNTIMES[name], scored, size_text(size) if size else "-", ms_text(ms)


def bench_lines(found: dict[str, Any]) -> Iterator[str]:
    latency = found["latency_ms"]
    if is_unsteady(found["speedup_intervals"]):
        yield _UNSTEADY
    for number in ("float32", "int8"):
        baselines = [
            n for n in latency if n.startswith("dense") and ("int8" in n) == (number == "int8")
        ]
        if not baselines:
            return
        fastest = min(baselines, key=latency.__getitem__)
        speedup = claimed_speedup(latency, found["speedup_intervals"], fastest, "engine")
        yield f"The engine {speed_words(speedup, f'the fastest dense {number} runtime')}."
    if not (leads := int8_leads(speedup, found["file_bytes"], found["int8_file_bytes"])):
        return
    theirs, ours = map(found["accuracy"].get, ("dense_onnxruntime_int8", "engine"))
    if theirs is None:
        yield f"Dense int8 is {leads}, but its {metric(found['unlabelled'])} is not measured."
        return
    yield int8_words(leads, theirs, ours, found["unlabelled"])
    if int8_is_as_good(theirs, ours):
        export = f"prunery export {shlex.quote(found['dense'])} --quantize int8 --out int8.onnx"
        yield f"`{export}` writes it, given your --dataset."
