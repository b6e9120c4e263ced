"""Models against MLPerf Tiny's int8 reference in LiteRT, side by side on one thread.

python benchmarks/mlperf_tiny.py REFERENCE.tflite [MODEL...]

It needs `ai-edge-litert`. LiteRT is timed on `invoke()` alone, and the engine on a whole call.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import prunery
from prunery.compress.timing import interleaved_ms, processor_name

if __name__ == "__main__":
    reference, *models = sys.argv[1:]
    interpreter = Interpreter(reference, num_threads=1)
    interpreter.allocate_tensors()
    rng = np.random.default_rng(0)
    pixels = rng.integers(-128, 128, (1, 32, 32, 3), np.int8)
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels)
    image = rng.standard_normal((1, 3, 32, 32), np.float32)
    calls: dict[str, Callable[[], object]] = {reference: interpreter.invoke}
    calls |= {model: partial(prunery.Engine(model, 1), image) for model in models}
    ms = interleaved_ms(calls, 3)
    print(processor_name())
    for name, each in ms.items():
        size = Path(name).stat().st_size
        print(f"{name}: {size:,} bytes, {each:.4f} ms, {ms[reference] / each:.2f}x")
