"""`quantize`: a float32 model file to an int16 one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from prunery.commands.export import FOREIGN_SUFFIXES
from prunery.commands.model_images import open_images
from prunery.compress.quantization.int16 import quantize
from prunery.importers.logit_error import logit_error
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model


def quantize_file(path: Path, dataset: str, out: Path) -> dict[str, Any]:
    model = read_model(path)
    if model.ranges is not None:
        raise PruneryError(f"{path} is int16 already. Give the float32 model that it came from.")
    _check_destination(model, path, out)
    images = open_images(model, path, dataset)
    images.warn_if_at_chance(Engine(model))
    int16 = quantize(model, images.samples())
    write_model(int16.model, out)
    return {
        "path": str(out),
        "file_bytes": out.stat().st_size,
        "float_file_bytes": path.stat().st_size,
        "unlabelled": images.unlabelled,
        "test_images": len(images.test),
        "test_accuracy": images.accuracy(Engine(int16.model), images.test),
        "quantization": images.int16_figures(model, int16),
    }


def _check_destination(model: ModelFile, path: Path, out: Path) -> None:
    if out.suffix.lower() in {*FOREIGN_SUFFIXES, ".onnx", ".pt", ".pt2", ".pth"} - {".prunery"}:
        raise PruneryError(
            f"--out {out} names another format. `quantize` writes a model file, such as "
            "small.prunery. For int8 ONNX, use `export --quantize int8`."
        )
    if out.exists() and not (out.is_file() and _is_replaceable(out, model)):
        what = "the model itself" if out.samefile(path) else "not an int16 copy of this model"
        raise PruneryError(f"{out} is {what}. --out must name a new file, such as small.prunery.")


def _is_replaceable(path: Path, model: ModelFile) -> bool:
    """Whether the file is empty, or holds the same weights rounded."""
    with suppress(PruneryError, ValueError):
        earlier = read_model(path)
        weights = (
            [np.asarray(node.tensors["weight"]) for node in each.graph.nodes if node.op == "conv"]
            for each in (model, earlier)
        )
        return earlier.ranges is not None and all(
            logit_error(rounded.reshape(1, -1), exact.reshape(1, -1)) < 0.01
            for exact, rounded in zip(*weights, strict=True)
        )
    return not path.stat().st_size
