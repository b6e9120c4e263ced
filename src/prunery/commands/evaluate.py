"""Scoring a model file on labelled images, in the engine."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from prunery.commands.inputs.likelier_order import likelier_order
from prunery.commands.model_splits import (
    MAY_BE_SEEN,
    NAME_THE_CLASSES,
    answers_to,
    held_out_of,
    is_all_for_testing,
    joint_history,
    open_for,
    with_models_classes,
)
from prunery.data.history import PARTS, TRAIN
from prunery.data.selection import Selection, Source
from prunery.data.split_record import run_of
from prunery.runs.report.accuracy import at_chance, class_table, percent_right
from prunery.terminal import progress, say
from prunery_runtime.engine.engine import Engine, Prediction
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some
from prunery_runtime.graph.model_file import read_model


def evaluate(model: Path, dataset: str, part: str, threads: int | None) -> dict[str, Any]:
    """`part` is train, val, test or all. Images keep the side that the model's run gave them."""
    engine = Engine(model, threads)
    read = read_model(model, keep_sparse=True)
    source, _ = open_for(read, model, dataset)
    history = joint_history(source, model)
    sure = history.covers(source.train)
    if whole := part == "test" and is_all_for_testing(source, history, dataset):
        source = replace(source, train=source.train.divide(0)[0], test=source.train)
    drawn = part in ("val", "test") and getattr(source, part) is None
    if drawn and not history.images and (run := run_of(model)):
        raise PruneryError(
            f"{run.path} has no record of its split, and its dataset was not {dataset} as it is "
            "now, so nothing shows which of these images it was trained on. Give a folder of "
            "images that it has not seen, with --split all."
        )
    if part == "all":
        splits = [each for each in (source.train, source.val, source.test) if each]
    else:
        splits = held_out_of(source, history, part)
    if not all(splits):
        new = " that the model has not seen" if history.images and part != "train" else ""
        raise PruneryError(f"{dataset} has no {part} images{new}. Try --split all.")
    sides = np.concatenate([history.sides(split) for split in splits])
    trained_on = int((sides == TRAIN).sum())
    if trained_on and part == "all":
        say(f"The model was trained on {trained_on:,} of these {len(sides):,} images.")
    if drawn and not sure:
        say(MAY_BE_SEEN)
    if whole and not sure:
        say(
            f"All of {dataset} is scored, and no run's record knows these images. If the model was "
            "trained on them in another form, it scores too high."
        )
    named, classes = with_models_classes(splits, source, read, model)
    labels = np.concatenate([split.labels for split in named])
    with progress() as bar:
        coming = chain.from_iterable(answers_to(engine, split) for split in named)
        answers = list(bar.track(coming, len(labels), description="Scoring"))
    found = np.array([answer.index for answer in answers])
    accuracy = percent_right(labels, found)
    order = None if read.classes else likelier_order(labels, found, len(classes))
    if order is not None:
        raise PruneryError(
            f"{model} names none of its classes. It scores {accuracy:.0f}% with the dataset's in "
            f"their own order, and {percent_right(labels, order[found]):.0f}% if they are "
            f"{name_some((classes[n] for n in order), 12)}. {NAME_THE_CLASSES}"
        )
    if at_chance(labels, found):
        warnings.warn(
            "The model is no better than chance on these images. Check that they are of its own "
            "kind, and that their classes are in its order.",
            PruneryWarning,
            1,
        )
    return {
        "split": part,
        "drawn": drawn,
        **({"held_out": sure} if drawn or whole else {}),
        **({"trained_on": trained_on} if trained_on else {}),
        "images": len(labels),
        "accuracy": accuracy,
        **({"test_accuracy": accuracy} if part == "test" else {}),
        "by_class": class_table(classes, labels, found),
        "not_sure": sum(not answer.sure for answer in answers),
        "wrong": _mistakes(_names(named, source), labels, answers, classes),
    }


def _names(splits: Sequence[Selection], source: Source) -> list[str]:
    """An image of an array has only its row, and each of the dataset's arrays has such a row."""
    parts = {id(own.source): part for part in PARTS if (own := getattr(source, part))}
    return [
        split.name(n) if split.files else f"{parts[id(split.source)]} {split.name(n)}"
        for split in splits
        for n in range(len(split))
    ]


def _mistakes(
    names: Sequence[str], labels: np.ndarray, answers: Sequence[Prediction], classes: Sequence[str]
) -> list[dict[str, Any]]:
    """The surest first, since those show a wrong label or a gap in the training images."""
    wrong = [each for each in zip(names, labels, answers, strict=True) if each[1] != each[2].index]
    return [
        {
            "image": name,
            "label": classes[label],
            "answer": classes[answer.index],
            "probability": answer.probability,
            "sure": answer.sure,
        }
        for name, label, answer in sorted(wrong, key=lambda w: (not w[2].sure, -w[2].probability))
    ]
