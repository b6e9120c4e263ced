"""`quantize`: a float32 model file to an int16 one."""

from pathlib import Path
from typing import Any

from prunery.commands.model_images import open_images
from prunery.compress.confidence.fitting import with_confidence
from prunery.compress.quantization.int16 import quantize
from prunery.export.destination import check_name, write_output
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.confidence import UNCALIBRATED
from prunery_runtime.graph.model_file import encode_model, read_model

_FORMATS = (
    "`quantize` writes a model file, such as small.prunery. For int8 ONNX, use "
    "`export --quantize int8`."
)


def quantize_file(path: Path, dataset: str, out: Path) -> dict[str, Any]:
    model = read_model(path)
    if model.ranges is not None:
        raise PruneryError(f"{path} is int16 already. Give the float32 model that it came from.")
    check_name(out, (".prunery",), _FORMATS)
    if out.exists() and out.samefile(path):
        raise PruneryError(f"{out} is the model itself. --out must name a new file.")
    images = open_images(model, path, dataset)
    images.warn_if_at_chance(Engine(model))
    int16 = quantize(model, images.samples())
    small = int16.model
    # int16 hardly moves the probabilities, so a confidence that was fitted still holds.
    if model.confidence_or_default == UNCALIBRATED:
        small = with_confidence(small, int16.float_outputs, images)
    return {
        "path": str(out),
        "file_bytes": write_output(out, encode_model(small), ".prunery"),
        "float_file_bytes": path.stat().st_size,
        "unlabelled": images.unlabelled,
        "test_images": len(images.test),
        "test_accuracy": images.accuracy(Engine(small), images.test),
        "quantization": images.int16_figures(model, int16),
    }
