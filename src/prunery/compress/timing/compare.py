"""A model file in the engine, beside the dense model in other runtimes."""

import statistics
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
import onnx

from prunery.compress.timing import peers
from prunery.compress.timing.interleave import processor_name, rounds_ms
from prunery.export.to_onnx import to_onnx
from prunery.runs.report.noise import ratio_interval
from prunery_runtime.engine.engine import Engine
from prunery_runtime.graph.model_file import read_model


class Timing(TypedDict):
    latency_ms: dict[str, float]
    speedup: float
    speedup_over_int8: float | None
    speedup_intervals: dict[str, list[float]]
    processor: str
    isa: str


def anchored(timing: Timing, engine_ms: float) -> Timing:
    """With another measurement of the engine, to which the rivals keep their measured ratios."""
    latency = timing["latency_ms"]
    scaled = {name: ms / latency["engine"] * engine_ms for name, ms in latency.items()}
    return timing | {"latency_ms": scaled}


def compare(
    model: Path,
    dense: Path,
    *,
    threads: int = 1,
    batch_size: int = 1,
    seconds: float = 2.0,
    openvino: bool = False,
    int8: onnx.ModelProto | None = None,
) -> Timing:
    """Milliseconds for an image. `speedup` is against the fastest float32 dense runtime.

    `int8` is the dense model, quantised. Intervals are keyed "a dense runtime/one of ours".
    """
    engine = Engine(model, threads)
    images = np.random.default_rng(0).standard_normal((batch_size, *engine.input_shape), np.float32)
    dense_onnx = to_onnx(read_model(dense))
    runners = {"dense_onnxruntime": peers.onnx_runtime(dense_onnx, threads)}
    if openvino:
        runners["dense_openvino"] = peers.openvino(dense_onnx, images.shape, threads)
    baselines = list(runners)
    if int8 is not None:
        runners["dense_onnxruntime_int8"] = peers.onnx_runtime(int8, threads)
        if openvino:
            runners["dense_openvino_int8"] = peers.openvino(int8, images.shape, threads)
    rivals = list(runners)
    if model != dense:
        runners["onnxruntime"] = peers.onnx_runtime(to_onnx(read_model(model)), threads)
    runners["engine"] = engine
    calls = {name: partial(runner, images) for name, runner in runners.items()}
    rounds = rounds_ms(calls, seconds, rest=0.05 * (threads > 1))
    latency = {name: statistics.median(ms) / batch_size for name, ms in rounds.items()}
    int8_ms = latency.get("dense_onnxruntime_int8")
    return {
        "latency_ms": latency,
        "speedup": min(latency[name] for name in baselines) / latency["engine"],
        "speedup_over_int8": int8_ms and int8_ms / latency["engine"],
        "speedup_intervals": {
            f"{rival}/{name}": ratio_interval(rounds[rival], rounds[name])
            for rival in rivals
            for name in rounds
            if name not in rivals
        },
        "processor": processor_name(),
        "isa": engine.isa,
    }
