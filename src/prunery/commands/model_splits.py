"""A dataset opened for a model file: in its class order, and without the images that it knows."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from prunery.data.classes import relabel
from prunery.data.held_out import three_splits, unseen
from prunery.data.history import PARTS, TRAIN, History
from prunery.data.names import part_named
from prunery.data.opening import open_source
from prunery.data.selection import Selection, Source
from prunery.data.split_record import history_of, run_of
from prunery.runs.report.accuracy import percent_right
from prunery.terminal import say
from prunery_runtime.engine.engine import Engine, Prediction
from prunery_runtime.errors import PruneryError, name_some
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.images.preprocess import Preprocess
from prunery_runtime.paths import user_path

_TRIAL_IMAGES = 256
# In percent. Numbers in another order, or counted from 1, would put most answers wrong.
_BORNE_OUT = 50
# The share of training images that a folder of new ones may hold by accident.
_STRAY_COPIES = 0.1
NAME_THE_CLASSES = (
    "Name its outputs in their order: with --classes for an ONNX file, or else with `classes` in "
    "prunery.save."
)
MAY_BE_SEEN = (
    "The images that are scored were drawn from the dataset, and no run's record shows whether the "
    "model was trained on them. If it was, it scores too high."
)


def joint_history(source: Source, *models: Path) -> History:
    joint = History()
    for run in map(run_of, models):
        own = (run and history_of(run, lambda: source)) or History(complete=False)
        joint = joint.joined(own)
    return joint


def is_all_for_testing(source: Source, history: History, dataset: str) -> bool:
    """Whether a dataset with no splits is clearly not the one that the model was trained on."""
    if source.val or source.test:
        return False
    path = user_path(dataset).resolve()
    beside = (part_named(each.name) for each in path.parent.glob("*/"))
    if part_named(path.name) in ("val", "test") and path.is_dir() and "train" in beside:
        return True
    trained_on = history.sides(source.train, by_name=True) == TRAIN
    return bool(history.images and trained_on.mean() < _STRAY_COPIES)


def held_out_of(source: Source, history: History, *parts: str) -> list[Selection]:
    """These splits as `train` draws them, with no copy of an image that the model has seen."""
    notes: list[str] = []
    own = parts == ("test",) and source.test is not None
    splits = source if own else three_splits(source, 0, history, notes=notes)
    found = [unseen(getattr(splits, p), PARTS.index(p), history, notes) for p in parts]
    for note in notes:
        say(note)
    return found


def open_for(
    model: ModelFile, path: Path, dataset: str, *, needs_labels: bool = True
) -> tuple[Source, Preprocess]:
    if model.preprocess is None:
        raise PruneryError(f"{path} records no normalisation. Save it with `preprocess`.")
    if model.graph.output_shape[1:] != (1, 1):
        raise PruneryError(f"{path} gives maps of {model.graph.output_shape}, not class scores.")
    shape, named = model.graph.input_shape, model.classes or ()
    source = open_source(
        dataset, shape[0], shape[1:], model.preprocess, named, needs_labels=needs_labels
    )
    return source, model.preprocess


def with_models_classes(
    splits: Sequence[Selection], source: Source, model: ModelFile, path: Path
) -> tuple[Sequence[Selection], tuple[str, ...]]:
    """The splits labelled by the model's outputs, and those outputs' names."""
    own, classes = model.class_names, source.classes
    if model.classes or len(classes) > len(own):
        return [relabel(split, classes, own) for split in splits], own
    numbers = [int(name) for name in classes if name.isdecimal()]
    numbered = len({*numbers}) == len(classes)
    if len(classes) == len(own) and not (numbered and numbers != sorted(numbers)):
        return splits, classes
    readings = {}
    if len(classes) == len(own):
        readings[f"in this order: {name_some(classes, 12)}"] = np.arange(len(own)), classes
    if numbered and max(numbers) < len(own):
        readings["for the outputs with their numbers, counted from 0"] = np.array(numbers), own
    sample = (source.train or splits[0]).divide(_TRIAL_IMAGES)[0]
    found = np.array([answer.index for answer in answers_to(Engine(model), sample)])
    lack = f"{path} names none of its {len(own)} classes"
    for way, (outputs, names) in readings.items():
        if (score := percent_right(outputs[sample.labels], found)) > _BORNE_OUT:
            say(f"{lack}. The dataset's are taken {way}, which {score:.0f}% of answers bear out.")
            return [split.renumbered(outputs) for split in splits], names
    raise PruneryError(
        f"{lack}, and its answers do not show which are the dataset's {len(classes)} "
        f"({name_some(classes, 12)}). {NAME_THE_CLASSES}"
    )


def answers_to(engine: Engine, split: Selection) -> Iterator[Prediction]:
    for pixels in split.chunks(engine.input_shape):
        yield from (best for (best,) in engine.rank_fitted(pixels, 1))
