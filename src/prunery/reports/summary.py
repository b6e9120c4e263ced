"""The before-and-after table, for the terminal and the page."""

from prunery.runs.result import Result

Row = tuple[str, str, str, str]
HEADER = ("", "Before", "After", "Change")


def size_text(count: float) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} KB"


def ms_text(ms: float) -> str:
    return f"{ms:.3f} ms" if ms < 1 else f"{ms:.2f} ms"


def _ratio(ratio: float, more: str, less: str) -> str:
    return f"{ratio:.1f}x {more}" if ratio >= 1 else f"{1 / ratio:.1f}x {less}"


def accuracy_row(before: float | None, after: float) -> Row:
    if before is None:
        return "Test accuracy", "-", f"{after:.2f}%", ""
    return "Test accuracy", f"{before:.2f}%", f"{after:.2f}%", f"{after - before:+.2f} points"


def file_row(before: int, after: int) -> Row:
    return "File", size_text(before), size_text(after), _ratio(before / after, "smaller", "larger")


def before_and_after(result: Result) -> list[Row]:
    latency = result.latency_ms
    dense_ms = latency["dense_onnxruntime"]
    rows = [
        accuracy_row(result.dense_test_accuracy, result.test_accuracy),
        (
            "Weights",
            f"{result.prunable_weights:,}",
            f"{result.nonzero_weights:,}",
            f"{result.sparsity:.2%} removed",
        ),
        file_row(result.dense_bytes, result.file_bytes),
        (
            "MACs by shape",
            f"{result.dense_macs:,}",
            f"{result.macs:,}",
            f"{1 - result.macs / result.dense_macs:.1%} fewer",
        ),
    ]
    if result.quantization and result.quantization["number"] == "int16":
        rows.append(("Numbers", "float32", "int16", ""))
    for name, label in (("engine", "Time, engine"), ("onnxruntime", "Time, ONNX Runtime")):
        if name in latency:
            change = _ratio(dense_ms / latency[name], "faster", "slower")
            same = 0.95 < dense_ms / latency[name] < 1.05
            rows.append(
                (label, ms_text(dense_ms), ms_text(latency[name]), "no faster" if same else change)
            )
    return rows


def timing_note(result: Result) -> str:
    return (
        "Times are for one image on one thread, against the dense model in ONNX Runtime, "
        f"on {result.processor}."
    )
