"""A model file in the engine, beside the dense model in other runtimes."""

from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np

from prunery.convert.to_onnx import to_onnx
from prunery.engine.engine import Engine
from prunery.graph.model_file import read_model
from prunery.timing import peers
from prunery.timing.interleave import interleaved_ms, processor_name


class Timing(TypedDict):
    latency_ms: dict[str, float]
    speedup: float
    processor: str
    isa: str


def compare(
    model: Path,
    dense: Path,
    *,
    threads: int = 1,
    batch_size: int = 1,
    seconds: float = 2.0,
    openvino: bool = False,
    int8: bool = False,
) -> Timing:
    """Milliseconds for an image. `speedup` is against the fastest float32 dense runtime."""
    engine = Engine(model, threads)
    images = np.random.default_rng(0).standard_normal((batch_size, *engine.input_shape), np.float32)
    dense_onnx = to_onnx(read_model(dense))
    runners = {"dense_onnxruntime": peers.onnx_runtime(dense_onnx, threads)}
    if openvino:
        runners["dense_openvino"] = peers.openvino(dense_onnx, images.shape, threads)
    baselines = list(runners)
    if int8:
        runners["dense_onnxruntime_int8"] = peers.onnx_runtime(
            peers.quantised(dense_onnx, images), threads
        )
    if model != dense:
        runners["onnxruntime"] = peers.onnx_runtime(to_onnx(read_model(model)), threads)
    runners["engine"] = engine
    calls = {name: partial(runner, images) for name, runner in runners.items()}
    timed = interleaved_ms(calls, seconds, rest=0.05 * (threads > 1))
    latency = {name: ms / batch_size for name, ms in timed.items()}
    return {
        "latency_ms": latency,
        "speedup": min(latency[name] for name in baselines) / latency["engine"],
        "processor": processor_name(),
        "isa": engine.isa,
    }
