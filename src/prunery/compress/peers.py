"""Other runtimes, set up to run a model in its own number type on a given number of threads."""

import importlib.util
import os
import sys
from collections.abc import Callable

import numpy as np
import onnx

Runner = Callable[[np.ndarray], np.ndarray]


def baselines(
    dense: onnx.ModelProto,
    int8: onnx.ModelProto | None,
    threads: int = 1,
    openvino_shape: tuple[int, ...] | None = None,
) -> dict[str, Runner]:
    """The dense model and its int8 form, under their names in `latency_ms`: in ONNX Runtime and,
    given a batch's shape, in OpenVINO."""
    runners = {}
    for number, model in (("", dense), ("_int8", int8)):
        if model is not None:
            runners[f"dense_onnxruntime{number}"] = onnx_runtime(model, threads)
            if openvino_shape:
                runners[f"dense_openvino{number}"] = openvino(model, openvino_shape, threads)
    return runners


def onnx_runtime(model: onnx.ModelProto, threads: int = 1) -> Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda images: session.run(None, {"images": images})[0]


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None


def openvino(model: onnx.ModelProto, shape: tuple[int, ...], threads: int = 1) -> Runner:
    # OpenVINO reports usage on import, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino as ov

    core = ov.Core()
    network = core.read_model(model.SerializeToString())
    network.reshape(list(shape))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda images: request.infer([images], share_inputs=True)[0]
