"""Each kind of kernel's time in a dense int16 net, beside the least that it could take.

python benchmarks/kernel_limits.py PHOTOS GMACS GBYTES [NET:SIDE ...]

GMACS is the core's peak in 16-bit multiply-adds a nanosecond, and GBYTES what its second cache
moves in one. A step's limit is the longer of its arithmetic at that peak (twice it with 8-bit
inputs) and its planes and weights at that rate. PHOTOS is any folder with JPEG files under it.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import timm

import prunery
from prunery.compress.timing import processor_name
from prunery_runtime.engine.engine import steps_of
from prunery_runtime.engine.lowering.steps import Step, Sums
from prunery_runtime.graph.model_file import read_model

NETS = (
    "mobilenetv3_small_100.lamb_in1k:96",
    "mobilenetv3_small_100.lamb_in1k:128",
    "mobilenetv3_large_100.ra_in1k:224",
    "mobilenetv4_conv_small.e2400_r224_in1k:160",
    "efficientnet_b0.ra_in1k:224",
)
CALIBRATION_IMAGES = 32
KERNELS = ("dot", "sparse", "depthwise", "linear", "other")


def bytes_moved(step: Step, extents: np.ndarray) -> int:
    weights = step.matrix.values.size if isinstance(step, Sums) else 0
    return int(extents[np.unique(step.reads())].sum() + extents[step.out].sum()) + weights


def row(path: Path, gmacs: float, gbytes: float) -> str:
    lowered = steps_of(read_model(path, keep_sparse=True))
    extents = np.zeros(lowered.plane_count, int)
    for step in lowered.steps:
        extents[step.out] = step.geometry.extent
    taken, limit = Counter[str](), Counter[str]()
    for step, label in zip(lowered.steps[1:], prunery.Engine(path, 1).profile(100), strict=True):
        kernel = label["kernel"] if label["kernel"] in KERNELS else "other"
        peak = (
            gmacs
            * {"int8": 2, "int16": 1, "float32": 1 if kernel == "linear" else 0.5}[label["number"]]
        )
        taken[kernel] += 1e3 * label["ms"]
        limit[kernel] += 1e-3 * max(label["macs"] / peak, bytes_moved(step, extents) / gbytes)
    return " | ".join(f"{taken[kernel]:.0f} ({limit[kernel]:.0f})" for kernel in KERNELS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("gmacs", type=float)
    parser.add_argument("gbytes", type=float)
    parser.add_argument("nets", nargs="*", default=NETS)
    arguments = parser.parse_args()
    photos, fitting = sorted(arguments.photos.rglob("*.jpg")), prunery.Preprocess(0.45, 0.225)
    photos = photos[:: max(1, len(photos) // CALIBRATION_IMAGES)]
    print(f"Microseconds (limit), on {processor_name()}\n| | {' | '.join(KERNELS)} |")
    for name, side in (each.split(":") for each in arguments.nets):
        shape = 3, int(side), int(side)
        images = fitting.normalise(np.stack([fitting.fit(each, shape) for each in photos]))
        model = timm.create_model(name, pretrained=True, num_classes=5).eval()
        with tempfile.TemporaryDirectory() as folder:
            path = prunery.save(model, images, Path(folder, "m"), quantize="int16")
            print(
                f"| {name} at {side} | {row(path, arguments.gmacs, arguments.gbytes)} |", flush=True
            )


if __name__ == "__main__":
    main()
