"""What `bench` found, as a table and in words."""

import shlex
from collections.abc import Iterator
from typing import Any

from prunery.runs.report.noise import claimed_speedup, is_unsteady
from prunery.runs.report.rival import int8_wins, speed_words
from prunery.runs.report.summary import UNSTEADY, Row, ms_text, size_text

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
        yield UNSTEADY
    for number in ("float32", "int8"):
        rivals = [
            n for n in latency if n.startswith("dense") and ("int8" in n) == (number == "int8")
        ]
        if not rivals:
            return
        fastest = min(rivals, key=latency.__getitem__)
        speedup = claimed_speedup(latency, found["speedup_intervals"], fastest, "engine")
        yield f"The engine {speed_words(speedup, f'the fastest dense {number} runtime')}."
    if wins := int8_wins(speedup, found["file_bytes"], found["int8_file_bytes"]):
        export = f"prunery export {shlex.quote(found['dense'])} --quantize int8 --out int8.onnx"
        yield f"Dense int8 wins on {wins}. `{export}` writes it, given your --dataset."
