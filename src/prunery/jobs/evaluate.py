"""Scoring a model file on labelled images, in the engine."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from prunery.data.dataset import three_splits
from prunery.engine.engine import Engine
from prunery.errors import PruneryError, PruneryWarning
from prunery.graph.model_file import read_model
from prunery.jobs.labelled import open_for, predictions, with_models_classes
from prunery.reports.accuracy import at_chance, class_table, percent_right


def evaluate(model: Path, dataset: str, part: str, threads: int | None) -> dict[str, Any]:
    """`part` is train, val, test or all. Splits are drawn as `prunery train` draws them."""
    engine = Engine(model, threads)
    read = read_model(model, keep_sparse=True)
    source, preprocess = open_for(read, model, dataset)
    if part == "all":
        splits = [each for each in (source.train, source.val, source.test) if each]
    else:
        splits = [three_splits(source)[("train", "val", "test").index(part)]]
    if not all(splits):
        raise PruneryError(f"{dataset} has no {part} images. Try --split all.")
    named, classes = with_models_classes(splits, source, read, model)
    labels = np.concatenate([split.labels.numpy() for split in named])
    shape, ending = engine.input_shape, read.ending
    found = np.concatenate([predictions(engine, s, shape, preprocess, ending) for s in named])
    accuracy = percent_right(labels, found)
    if at_chance(labels, found):
        warnings.warn(
            "The model is no better than chance on these images. Check that they are of its own "
            "kind, and that their classes are in its order.",
            PruneryWarning,
            1,
        )
    return {
        "split": part,
        "drawn": part == "test" and source.test is None,
        "images": len(labels),
        "accuracy": accuracy,
        **({"test_accuracy": accuracy} if part == "test" else {}),
        "by_class": class_table(classes, labels, found),
    }
