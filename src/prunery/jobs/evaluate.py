"""Scoring a model file on labelled images, in the engine."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

from prunery.data.classes import relabel
from prunery.data.dataset import open_source, three_splits
from prunery.data.split import Split, unit_scale
from prunery.engine.engine import Engine
from prunery.errors import PruneryError, PruneryWarning
from prunery.graph.model_file import read_model
from prunery.images.preprocess import Preprocess
from prunery.reports.accuracy import class_table, percent_right
from prunery.terminal import messages


def engine_predictions(engine: Engine, split: Split, preprocess: Preprocess) -> np.ndarray:
    found = []
    with Progress(console=messages, transient=True, disable=not messages.is_terminal) as progress:
        task = progress.add_task("Scoring", total=len(split))
        for images in split.chunks(engine.input_shape):
            found.append(engine(preprocess.standardise(unit_scale(images).numpy())).argmax(1))
            progress.advance(task, len(images))
    return np.concatenate(found)


def evaluate(model: Path, dataset: str, part: str, threads: int | None) -> dict[str, Any]:
    """`part` is train, val, test or all. Splits are drawn as training draws them."""
    engine = Engine(model, threads)
    if engine.preprocess is None:
        raise PruneryError(f"{model} records no normalisation. Save it with `preprocess`.")
    named, shape = read_model(model, keep_sparse=True).classes, engine.input_shape
    source = open_source(dataset, shape[0], shape[1:], engine.preprocess, named or ())
    if part == "all":
        splits = [each for each in (source.train, source.val, source.test) if each]
    else:
        splits = [three_splits(source)[("train", "val", "test").index(part)]]
    if not all(splits):
        raise PruneryError(f"{dataset} has no {part} images. Try --split all.")
    if named or len(source.classes) > len(engine.classes):
        classes = engine.classes
        splits = [relabel(split, source.classes, classes) for split in splits]
    else:
        classes = source.classes
        if len(classes) < len(engine.classes) and not all(map(str.isdecimal, classes)):
            warnings.warn(
                f"{model} names none of its {len(engine.classes)} classes, so the dataset's "
                f"{len(classes)} are taken for the first ones. Save it with `classes`.",
                PruneryWarning,
                1,
            )
    labels = np.concatenate([split.labels.numpy() for split in splits])
    found = np.concatenate(
        [engine_predictions(engine, split, engine.preprocess) for split in splits]
    )
    accuracy = percent_right(labels, found)
    return {
        "split": part,
        "drawn": part == "test" and source.test is None,
        "images": len(labels),
        "accuracy": accuracy,
        **({"test_accuracy": accuracy} if part == "test" else {}),
        "by_class": class_table(classes, labels, found),
    }
