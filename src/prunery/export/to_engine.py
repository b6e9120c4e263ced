"""Running a model that is not in a file yet."""

import tempfile
from pathlib import Path

from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import ModelFileError
from prunery_runtime.graph.model_file import ModelFile, write_model


def to_engine(model: ModelFile, threads: int | None = 1) -> Engine:
    """By way of a file, so that it is just what a user would load."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.prunery")
        write_model(model, path)
        try:
            return Engine(path, threads)
        except ModelFileError as error:
            shape = "x".join(map(str, model.graph.input_shape))
            message = str(error).replace(str(path), f"The model, on images of {shape},")
            raise ModelFileError(f"{message} Smaller images may fit.") from None
