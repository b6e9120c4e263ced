"""Scoring a model file on labelled images, in the engine."""

from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import track

from prunery.data.dataset import open_source, relabel, three_splits
from prunery.data.split import CHUNK, Split, unit_scale
from prunery.engine.engine import Engine
from prunery.errors import PruneryError
from prunery.graph.model_file import read_model
from prunery.images.preprocess import Preprocess
from prunery.reports.accuracy import class_table, percent_right
from prunery.terminal import messages


def engine_predictions(engine: Engine, split: Split, preprocess: Preprocess) -> np.ndarray:
    chunks, quiet = -(-len(split) // CHUNK), not messages.is_terminal
    batches = track(
        split.batches(), "Scoring", chunks, console=messages, transient=True, disable=quiet
    )
    found = [engine(preprocess.standardise(unit_scale(x).numpy())).argmax(1) for x, _ in batches]
    return np.concatenate(found)


def evaluate(model: Path, dataset: str, part: str, threads: int | None) -> dict[str, Any]:
    """`part` is train, val, test or all. Splits are drawn as training draws them."""
    engine = Engine(model, threads)
    if engine.preprocess is None:
        raise PruneryError(f"{model} records no normalisation. Save it with `preprocess`.")
    source = open_source(dataset, engine.input_shape[0], engine.input_shape[1:])
    if part == "all":
        splits = [each for each in (source.train, source.val, source.test) if each]
    else:
        splits = [three_splits(source)[("train", "val", "test").index(part)]]
    if not all(splits):
        raise PruneryError(f"{dataset} has no {part} images. Try --split all.")
    if read_model(model, keep_sparse=True).classes or len(source.classes) > len(engine.classes):
        classes = engine.classes
        splits = [relabel(split, source.classes, classes) for split in splits]
    else:
        classes = source.classes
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
