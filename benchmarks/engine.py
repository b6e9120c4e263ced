"""The engine against its peers: the table of docs/results.md, and the plot beside it.

python benchmarks/engine.py OUT [--deepsparse PYTHON] [--cifar-run RUN]

OpenVINO is timed if it is installed. DeepSparse runs from an environment of its own.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch

import prunery
from prunery.convert.capture import capture
from prunery.convert.logit_error import logit_error
from prunery.convert.to_onnx import to_onnx
from prunery.graph.fold import fold
from prunery.graph.model_file import ModelFile, read_model
from prunery.quantization.int8 import static_int8
from prunery.reports.pages import new_plot
from prunery.runs.folder import RunFolder
from prunery.timing import peers
from prunery.timing.compare import compare
from prunery.timing.interleave import interleaved_ms, processor_name

SPARSITIES = (0.0, 0.5, 0.8, 0.9, 0.95, 0.99)
IMAGES = np.random.default_rng(0).standard_normal((64, 3, 224, 224), np.float32)
IMAGE = IMAGES[:1]
DEEPSPARSE = """
import sys, deepsparse, numpy
engine = deepsparse.Engine(sys.argv[1], batch_size=1, num_cores=1)
image = numpy.random.randn(1, 3, 224, 224).astype("float32")
for _ in sys.stdin:
    engine([image])
    print(flush=True)
"""
COLD_START = """
import re, sys, numpy, prunery
prunery.Engine(sys.argv[1], 1)(numpy.zeros((1, 3, 224, 224), "float32"))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def deepsparse(python: str, model: torch.nn.Module, path: Path) -> Callable[[], object]:
    """It gets the original architecture with its zeros. A call is one line down a pipe."""
    proto = to_onnx(ModelFile(fold(capture(model, torch.from_numpy(IMAGE)))))
    proto.opset_import[0].version, proto.ir_version = 13, 7
    for end in (proto.graph.input[0], proto.graph.output[0]):
        end.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(proto, path)
    worker = subprocess.Popen(
        [python, "-c", DEEPSPARSE, path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env={"NM_DISABLE_ANALYTICS": "True", "NM_VERSION_CHECK": "false"},
    )

    def call() -> None:
        worker.stdin.write(b"\n")
        if not worker.stdout.readline():
            raise SystemExit("DeepSparse has stopped.")

    return call


def resnet50(out: Path, python: str | None) -> dict[str, Any]:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    calls, errors = {}, []
    for sparsity in SPARSITIES:
        prunery.prune_weights(model, sparsity)
        engine = prunery.Engine(prunery.save(model, IMAGE, out / f"{sparsity}.prunery"), 1)
        errors.append(logit_error(engine(IMAGE), model(torch.from_numpy(IMAGE)).detach().numpy()))
        calls[f"prunery {sparsity}"] = partial(engine, IMAGE)
        if python and sparsity >= 0.8:
            calls[f"DeepSparse {sparsity}"] = deepsparse(python, model, out / f"{sparsity}.onnx")
    dense = to_onnx(read_model(out / "0.0.prunery"))
    calls["ONNX Runtime"] = partial(peers.onnx_runtime(dense), IMAGE)
    calls["ONNX Runtime int8"] = partial(peers.onnx_runtime(static_int8(dense, [IMAGE])), IMAGE)
    if peers.has_openvino():
        calls["OpenVINO"] = partial(peers.openvino(dense, IMAGE.shape), IMAGE)
    ms = interleaved_ms(calls, 20)
    best = min(ms["ONNX Runtime"], ms.get("OpenVINO", np.inf))
    return {"ms": ms, "speedup": {n: best / t for n, t in ms.items()}, "logit_error": max(errors)}


def threads_and_batches(path: Path) -> dict[str, Any]:
    one, two = prunery.Engine(path, 1), prunery.Engine(path, 2)
    # Two images on two threads share nothing, so they show what the second core can give at most.
    calls = {"1": partial(one, IMAGE), "2": partial(two, IMAGE)}
    threads = interleaved_ms(calls | {"2, two images": partial(two, IMAGES[:2])}, 4)
    batches = interleaved_ms({n: partial(one, IMAGES[:n]) for n in (1, 15, 16, 17, 64)}, 0)
    return {
        "ms_by_threads": threads,
        "ms_an_image_by_batch": {n: t / n for n, t in batches.items()},
    }


def cold_start(path: Path) -> dict[str, float]:
    peaks: list[int] = []
    command = [sys.executable, "-c", COLD_START, path]
    ms = interleaved_ms({0: lambda: peaks.append(int(subprocess.check_output(command)))}, 0)[0]
    return {"seconds": ms / 1e3, "peak_mb": max(peaks) * 1024 / 1e6}


def plot(speedups: dict[str, float], path: Path) -> None:
    figure, (axes,) = new_plot(("Sparsity", "Speed-up over the fastest dense float32"))
    for name in ("prunery", "DeepSparse"):
        known = [s for s in SPARSITIES if f"{name} {s}" in speedups]
        if known:
            axes.plot(
                [1 - s for s in known], [speedups[f"{name} {s}"] for s in known], "o-", label=name
            )
    for name, style in (("ONNX Runtime", "-"), ("OpenVINO", "--"), ("ONNX Runtime int8", ":")):
        if name in speedups:
            axes.axhline(speedups[name], color="grey", ls=style, label=f"{name}, dense")
    axes.set(xscale="log", title=f"ResNet-50, one thread, {processor_name()}")
    axes.set_xticks([1 - s for s in SPARSITIES], [f"{s:g}" for s in SPARSITIES])
    axes.minorticks_off()
    axes.invert_xaxis()
    axes.legend(frameon=False)
    figure.set_size_inches(6.5, 3.8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--deepsparse", metavar="PYTHON")
    parser.add_argument("--cifar-run", type=RunFolder)
    arguments = parser.parse_args()
    out, versus = arguments.out, partial(compare, openvino=peers.has_openvino(), seconds=4)
    found = {"processor": processor_name(), "resnet50": resnet50(out, arguments.deepsparse)}
    plot(found["resnet50"]["speedup"], out / "speedup.png")
    mobilenet = prunery.save(timm.create_model("mobilenetv2_100"), IMAGE, out / "mobilenet.prunery")
    found["unpruned mobilenet_v2"] = versus(mobilenet, mobilenet)
    found["resnet50 0.95"] = threads_and_batches(out / "0.95.prunery")
    found["cold start"] = {s: cold_start(out / f"{s}.prunery") for s in SPARSITIES}
    if run := arguments.cifar_run:
        facts = {
            key: getattr(run.read_result(), key)
            for key in ("sparsity", "test_accuracy", "file_bytes")
        }
        found["cifar"] = facts | versus(run.model, run.dense_model)
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
