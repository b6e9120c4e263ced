"""What a MODEL argument means: a model file, a run folder's, or an ONNX file brought in."""

import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prunery.runs.folder import RunFolder
from prunery.runs.settings.run import ONNX_SETTINGS
from prunery.runs.settings.schema import flag
from prunery.train.recipes.registry import settings_for
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.images.preprocess import PIXELS
from prunery_runtime.paths import is_hugging_face, is_onnx, model_path


@contextmanager
def model_file(arguments: Namespace, model: Path) -> Iterator[Path]:
    """An ONNX file becomes a model file for the while, and messages keep the user's name for it."""
    given = {name: getattr(arguments, name) for name in ONNX_SETTINGS if name in arguments}
    if given and not any(is_onnx(getattr(arguments, each, None)) for each in ("model", "dense")):
        raise PruneryError(
            f"{flag(next(iter(given)))} is for ONNX files. A model file has its own."
        )
    if is_hugging_face(model) and not RunFolder(model).holds_run:
        raise PruneryError(
            f"{model} is a Hugging Face model. `prunery prune --arch {model}` takes it, and "
            f"`{arguments.command}` then takes that run, or its dense.prunery."
        )
    if not is_onnx(model):
        yield model_path(model)
        return
    from prunery.commands.inputs.onnx_file import write_as_model_file

    out = getattr(arguments, "out", None)
    if out and out.exists() and model.exists() and out.samefile(model):
        raise PruneryError(f"{out} is the model itself. --out must name a new file.")
    # One word may hold a whole list, with commas.
    given = {n: v[0] if isinstance(v, list) and len(v) == 1 else v for n, v in given.items()}
    settings = settings_for("train", {"arch": str(model), **given})
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, model.name)
        if not write_as_model_file(settings, getattr(arguments, "dataset", None), path):
            _mind_the_pixels(arguments.command, model)
        with _renaming(str(path), str(model)):
            yield path


def _mind_the_pixels(command: str, model: Path) -> None:
    lack = f"{model} does not say how its pixels are scaled"
    advice = f"Give --pixels ({', '.join(PIXELS)}), or --mean and --std."
    if command == "predict":
        raise PruneryError(f"{lack}. {advice} `prunery eval` with a dataset finds the likeliest.")
    if command == "export":
        warnings.warn(f"{lack}, so neither will the export. {advice}", PruneryWarning, 1)


@contextmanager
def _renaming(scratch: str, own: str) -> Iterator[None]:
    def reworded(message: object) -> str:
        return (
            str(message).replace(scratch, own).replace("Save it with `classes`", "Give --classes")
        )

    with warnings.catch_warnings():
        show = warnings.showwarning
        warnings.showwarning = lambda text, *rest: show(reworded(text), *rest)  # type: ignore[assignment]
        try:
            yield
        except PruneryError as error:
            raise type(error)(reworded(error)) from None
