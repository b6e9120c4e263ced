"""The engine against dense int8 on ResNets and a ViT, with a plot of speed by sparsity.

python benchmarks/engine.py PHOTOS OUT [PART ...]

PHOTOS is any folder with JPEG files under it, to calibrate on. The models are made once, and kept
in OUT. OpenVINO is timed if it is installed.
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

import prunery
from prunery.compress import peers
from prunery.compress.quantization.int8 import static_int8
from prunery.compress.timing import interleaved_ms, processor_name
from prunery.export.to_onnx import to_onnx
from prunery.runs.report.pages import new_plot
from prunery_runtime.graph.model_file import read_model, write_model

# timm's name, the side of the image, and the sparsities. The ViT's weights are random.
MODELS = {
    "resnet50": ("resnet50.a1_in1k", 224, (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)),
    "resnet18": ("resnet18.a1_in1k", 96, (0.9,)),
    "vit": ("vit_small_patch16_224", 224, (0.9,)),
}
CALIBRATION_IMAGES = 8
PEAK = 'print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])'
STARTS = {
    "resnet50-0.95-int16": "import prunery; prunery.Engine(sys.argv[1], 1)(image)",
    "resnet50-int8.onnx": "import onnxruntime as ort; one = ort.SessionOptions(); "
    "one.intra_op_num_threads = 1; "
    "ort.InferenceSession(sys.argv[1], one).run(None, {'images': image})",
}


def make(name: str, photos: list[Path], out: Path) -> None:
    """Pruned in one shot by global magnitude, so they say nothing about accuracy."""
    import timm
    import torch

    from prunery.compress.quantization.calibrate import calibrate
    from prunery.compress.quantization.int16 import to_int16

    arch, side, sparsities = MODELS[name]
    torch.manual_seed(0)
    fitting = prunery.Preprocess(0.45, 0.225)
    images = fitting.normalise(np.stack([fitting.fit(each, (3, side, side)) for each in photos]))
    model = timm.create_model(arch, pretrained="." in arch)
    dense = to_onnx(read_model(prunery.save(model.eval(), images[:1], out / f"{name}-dense")))
    for sparsity in sparsities:
        prunery.prune_weights(model, sparsity)
        file = read_model(prunery.save(model, images[:1], out / f"{name}-{sparsity}-float32"))
        # Unchecked, so that every layer is timed in int16.
        write_model(
            to_int16(file, calibrate(file.graph, [images])), out / f"{name}-{sparsity}-int16"
        )
    onnx.save(static_int8(dense, [images]), out / f"{name}-int8.onnx")


def noise(name: str, batch: int) -> np.ndarray:
    side = MODELS[name][1]
    return np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)


def against_int8(name: str, batch: int, out: Path) -> dict[str, Any]:
    images, int8 = noise(name, batch), onnx.load(out / f"{name}-int8.onnx")
    runners = {"ONNX Runtime int8": peers.onnx_runtime(int8)}
    if peers.has_openvino():
        runners["OpenVINO int8"] = peers.openvino(int8, images.shape)
    runtimes = list(runners)
    runners["ONNX Runtime float32"] = peers.onnx_runtime(to_onnx(read_model(out / f"{name}-dense")))
    for sparsity in MODELS[name][2]:
        for number in ("int16", "float32"):
            runners[f"{number} {sparsity}"] = prunery.Engine(out / f"{name}-{sparsity}-{number}", 1)
    ms = interleaved_ms({key: partial(run, images) for key, run in runners.items()}, 10)
    best = min(ms[each] for each in runtimes)
    return {key: {"ms an image": t / batch, "against int8": best / t} for key, t in ms.items()}


def resnet50(out: Path) -> dict[str, Any]:
    found, sparsities = against_int8("resnet50", 1, out), MODELS["resnet50"][2]
    figure, (axes,) = new_plot(("Sparsity", "Speed against the faster dense int8"))
    kept = [1 - each for each in sparsities]
    for number in ("int16", "float32"):
        speeds = [found[f"{number} {each}"]["against int8"] for each in sparsities]
        axes.plot(kept, speeds, "o-", label=f"prunery, {number}")
    axes.axhline(1, color="grey", label="dense int8")
    axes.set(xscale="log", title=f"ResNet-50, one thread\n{processor_name()}", ylim=0)
    axes.set_xticks(kept, [f"{each:g}" for each in sparsities])
    axes.minorticks_off()
    axes.invert_xaxis()
    axes.legend(frameon=False)
    figure.set_size_inches(6.5, 3.8)
    figure.savefig(out / "speedup.png", dpi=110)
    return found


def threads(out: Path) -> dict[Any, Any]:
    """Two images on two threads share nothing, so they show the most that a second core gives."""
    images, found = noise("resnet50", 2), {}
    for sparsity in (0.8, 0.9, 0.95):
        one, two = (prunery.Engine(out / f"resnet50-{sparsity}-int16", count) for count in (1, 2))
        calls = {"one": partial(one, images[:1]), "two": partial(two, images[:1])}
        found[sparsity] = interleaved_ms(calls | {"two, two images": partial(two, images)}, 4)
    return found


def start(out: Path) -> dict[str, Any]:
    """A new process, up to its first answer."""
    peaks: dict[str, int] = {}

    def answer(file: str) -> None:
        image = "import re, sys, numpy; image = numpy.zeros((1, 3, 224, 224), 'float32')"
        script = "\n".join([image, STARTS[file], PEAK])
        peaks[file] = int(subprocess.check_output([sys.executable, "-c", script, out / file]))

    ms = interleaved_ms({file: partial(answer, file) for file in STARTS}, 0)
    return {f: {"seconds": t / 1e3, "peak MB": peaks[f] * 1024 / 1e6} for f, t in ms.items()}


def sizes(out: Path) -> dict[Any, Any]:
    found = {}
    for sparsity in MODELS["resnet50"][2]:
        path = out / f"resnet50-{sparsity}-int16"
        convs = [node for node in read_model(path).graph.nodes if node.op == "conv"]
        weights = sum(np.count_nonzero(np.asarray(node.tensors["weight"])) for node in convs)
        size = path.stat().st_size
        found[sparsity] = {"bytes": size, "bytes a surviving weight": size / weights}
    return found | {"dense int8": (out / "resnet50-int8.onnx").stat().st_size}


PARTS: dict[str, Callable[[Path], object]] = {
    "resnet50": resnet50,
    "resnet18": partial(against_int8, "resnet18", 1),
    "resnet18-batch": partial(against_int8, "resnet18", 16),
    "vit": partial(against_int8, "vit", 1),
    "threads": threads,
    "start": start,
    "sizes": sizes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    arguments = parser.parse_args()
    out, photos = arguments.out, sorted(arguments.photos.rglob("*.jpg"))
    out.mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        if not (out / f"{name}-int8.onnx").exists():
            make(name, photos[:: max(1, len(photos) // CALIBRATION_IMAGES)], out)
    print(processor_name())
    for part in arguments.parts or PARTS:
        print(part, json.dumps(PARTS[part](out), indent=1))


if __name__ == "__main__":
    main()
