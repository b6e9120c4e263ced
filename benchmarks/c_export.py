"""C exports at -O2 -march=native against Engine, on one thread.

python benchmarks/c_export.py MODEL... [--compilers gcc clang] [--seconds 3]
"""

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import prunery
from prunery.compress.timing import interleaved_ms, processor_name
from prunery.export.destination import write_files
from prunery.export.portable.c_export import c_export
from prunery_runtime.engine.planning.calls import aligned_bytes
from prunery_runtime.graph.model_file import read_model


def compiled(compiler: str, folder: Path, *buffers: np.ndarray) -> Callable[[], object]:
    library = folder / f"{Path(compiler).name}.so"
    flags = "-O2 -march=native -shared -fPIC".split()
    subprocess.run([compiler, *flags, folder / "model.c", "-lm", "-o", library], check=True)
    pointers = [ctypes.c_void_p(each.ctypes.data) for each in buffers]
    return partial(ctypes.CDLL(str(library)).model_run, *pointers)


def measure(path: Path, compilers: list[str], seconds: float) -> None:
    engine, export = prunery.Engine(path, 1), c_export(read_model(path, keep_sparse=True))
    image = np.random.default_rng(0).standard_normal((1, *engine.input_shape), np.float32)
    expected, arena = engine(image), aligned_bytes(export.arena_bytes)
    logits = {compiler: np.zeros_like(expected) for compiler in compilers}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), export.files)
        runtimes = {c: compiled(c, Path(folder), image, logits[c], arena) for c in compilers}
    ms = interleaved_ms({"Engine": partial(engine, image), **runtimes}, seconds)
    print(f"{path.name}: Engine {ms['Engine']:.3f} ms")
    for compiler, found in logits.items():
        error = np.abs(found - expected).max() / np.abs(expected).max()
        ratio = ms[compiler] / ms["Engine"]
        print(f"  {compiler}: {ms[compiler]:.3f} ms, {ratio:.2f}x, logits off by {error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--compilers", nargs="+", default=["gcc", "clang"])
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    print(processor_name())
    for model in arguments.models:
        measure(model, arguments.compilers, arguments.seconds)
