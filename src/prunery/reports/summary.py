"""The before-and-after table, for the terminal and the page."""

from prunery.runs.result import Result

HEADER = ("", "Before", "After", "Change")


def size_text(count: float) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} KB"


def ms_text(ms: float) -> str:
    return f"{ms:.3f} ms" if ms < 1 else f"{ms:.2f} ms"


def _ratio(ratio: float, more: str, less: str) -> str:
    return f"{ratio:.1f}x {more}" if ratio >= 1 else f"{1 / ratio:.1f}x {less}"


def before_and_after(result: Result) -> list[tuple[str, str, str, str]]:
    before, after = result.dense_test_accuracy, result.test_accuracy
    latency, dense_bytes, file_bytes = result.latency_ms, result.dense_bytes, result.file_bytes
    dense_ms = latency["dense_onnxruntime"]
    rows = [
        (
            "Test accuracy",
            f"{before:.2f}%" if before is not None else "-",
            f"{after:.2f}%",
            f"{after - before:+.2f} points" if before is not None else "",
        ),
        (
            "Weights",
            f"{result.prunable_weights:,}",
            f"{result.nonzero_weights:,}",
            f"{result.sparsity:.2%} removed",
        ),
        (
            "File",
            size_text(dense_bytes),
            size_text(file_bytes),
            _ratio(dense_bytes / file_bytes, "smaller", "larger"),
        ),
        (
            "MACs by shape",
            f"{result.dense_macs:,}",
            f"{result.macs:,}",
            f"{1 - result.macs / result.dense_macs:.1%} fewer",
        ),
    ]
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
