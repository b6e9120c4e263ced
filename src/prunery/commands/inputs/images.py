"""Gathering a run's images, at the size and normalisation that its model takes."""

import operator
import shlex
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from prunery.commands.inputs.published import are_among_labels
from prunery.data.classes import UnknownClassesError, are_only_numbers
from prunery.data.dataset import Data, open_parts, prepare
from prunery.data.history import History
from prunery.data.names import class_name
from prunery.data.selection import Source
from prunery.data.split_record import history_of, read_split, redraw_splits, run_of
from prunery.importers.models.hugging_face import Card
from prunery.importers.models.weights import state_digest
from prunery.runs.folder import RunFolder
from prunery.runs.settings.run import RunSettings
from prunery.terminal import say
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some
from prunery_runtime.images.preprocess import Preprocess


@dataclass(frozen=True)
class Given:
    """Objects from Python that stand in for `--arch` and `--dataset`."""

    model: nn.Module | None = None
    data: dict[str, Any] = field(default_factory=dict)
    # A folder that holds this run, whose split is kept.
    resumed: RunFolder | None = None

    def fingerprint(self) -> list[object]:
        """What tells these objects from others, for naming a run folder."""
        parts = [str(part) if isinstance(part, str | Path) else part for part in self.data.values()]
        sizes = [p if isinstance(p, str) else operator.length_hint(p) for p in parts]
        return [
            *([state_digest(self.model.state_dict())] if self.model is not None else []),
            *sizes,
        ]


def load_data(
    settings: RunSettings,
    given: Given,
    channels: int | None,
    library: Preprocess | None,
    card: Card | None = None,
    recorded: Preprocess | None = None,
    saved_classes: tuple[str, ...] = (),
) -> Data:
    """`channels` is what the model takes, and `library` its library's normalisation of colour."""
    preprocess = Preprocess(settings.mean, settings.std) if settings.mean and settings.std else None
    side = settings.image_size
    size = (side, side) if isinstance(side, int) else side
    classes = settings.classes
    start = settings.weights or settings.pretrained_weights
    learnt: tuple[str, ...] = ()
    if start and Path(start).is_dir():
        # A run's weights only work on the pixels and labels that they were trained with.
        earlier = RunFolder(start).read_result()
        channels, height, width = earlier.input_shape
        size = size or (height, width)
        if earlier.preprocess:
            own = _at_size(Preprocess(**earlier.preprocess), (height, width), size)
            preprocess = _normalised_as(preprocess, own)
        if not (earlier.unlabelled and are_only_numbers(earlier.classes)):
            learnt = tuple(earlier.classes)
        if settings.weights:
            classes = _classes_of_run(learnt, settings)
    elif recorded:
        preprocess = _normalised_as(preprocess, recorded)
    elif card and card.shape and card.preprocess:
        size = size or card.shape[1:]
        preprocess = _normalised_as(preprocess, _at_size(card.preprocess, card.shape[1:], size))
    parts = {"val": settings.val} if settings.val else {}
    parts |= given.data or {"train": settings.dataset}
    source = open_parts(parts, channels, size, preprocess, classes or learnt or saved_classes)
    val_wanted, resumed, history = settings.val_wanted, given.resumed, None
    if resumed and (begun := redraw_splits(resumed, replace(source, by_position=True))):
        # Earlier releases drew every split by position.
        source, val_wanted = replace(source, by_position=True), len(begun.val)
    else:
        source, history = _with_history(source, settings, parts)
    history = (resumed and read_split(resumed)) or history
    if preprocess is None and source.shape[0] == 3:
        preprocess = library
    if saved_classes and not classes:
        classes = _classes_of_checkpoint(saved_classes, source, settings)
    if learnt and not classes:
        place = {name: number for number, name in enumerate(learnt)}
        names = source.names or source.classes
        classes = tuple(sorted(names, key=lambda name: place.get(name, len(place))))
    if card and not classes and are_among_labels(source, card):
        classes = card.labels
    try:
        return prepare(
            source,
            classes=classes,
            preprocess=preprocess,
            subset=settings.subset,
            memory_limit=settings.memory_limit,
            val_wanted=val_wanted,
            val_from_test=settings.val_from_test,
            history=history,
        )
    except UnknownClassesError as error:
        if settings.weights and not settings.classes:
            raise PruneryError(f"{error} {_to_learn_new_classes(settings)}") from None
        raise


def _with_history(
    source: Source, settings: RunSettings, parts: dict[str, Any]
) -> tuple[Source, History | None]:
    """What the run that the weights come from has seen, if they come from one."""
    start = settings.weights or settings.pretrained_weights
    if not (start and (run := run_of(start))):
        return source, None

    def source_of_the_run() -> Source:
        earlier = run.read_result() if run.finished else None
        if earlier is None or tuple(earlier.input_shape) == source.shape or not source.repeatable:
            return source
        channels, height, width = earlier.input_shape
        own = Preprocess(**earlier.preprocess or {})
        with warnings.catch_warnings(action="ignore", category=PruneryWarning):
            return open_parts(parts, channels, (height, width), own, earlier.classes)

    if history := history_of(run, source_of_the_run):
        return source, history
    if source.test is None or source.val is None:
        note = (
            f"{run.path} has no record of its split, and its dataset was not this one as it is "
            "now. It may have been trained on the images that are held out here."
        )
        warnings.warn(note, PruneryWarning, 1)
        source = replace(source, notes=(*source.notes, note))
    return source, History(complete=False)


def _classes_of_run(learnt: tuple[str, ...], settings: RunSettings) -> tuple[str, ...] | None:
    """`--classes` may give a run's outputs new names, but not each other's."""
    asked = settings.classes
    if not (asked and learnt) or are_only_numbers(learnt):
        return asked or learnt or None
    moved = {
        class_name(new)
        for new, old in zip(asked, learnt, strict=False)
        if class_name(new) != class_name(old)
    }
    if 1 < len(asked) != len(learnt) or moved & {*map(class_name, learnt)}:
        raise PruneryError(
            f"--classes does not fit {settings.weights}, whose outputs are "
            f"{name_some(learnt, 12)}. Keep to that order, or leave --classes out. "
            f"{_to_learn_new_classes(settings)}"
        )
    return asked


def _classes_of_checkpoint(
    saved: tuple[str, ...], source: Source, settings: RunSettings
) -> tuple[str, ...] | None:
    own = source.names or source.classes
    if {*map(class_name, own)} <= {*map(class_name, saved)}:
        if own != saved:
            say(
                f"The classes are in the order that {settings.weights} records: {name_some(saved)}."
            )
        return saved
    if are_only_numbers(saved):
        return None
    if are_only_numbers(own) and len(own) == len(saved):
        return saved
    raise PruneryError(
        f"{settings.weights} records classes ({name_some(saved)}) that are not the dataset's "
        f"({name_some(own)}). If only the names differ, give the dataset's in that order with "
        f"--classes. {_to_learn_new_classes(settings)}"
    )


def _to_learn_new_classes(settings: RunSettings) -> str:
    return (
        f"To learn new classes, give --pretrained-weights {shlex.quote(str(settings.weights))} in "
        "place of --weights: that keeps every layer but the classifier."
    )


def _normalised_as(asked: Preprocess | None, own: Preprocess) -> Preprocess:
    return replace(own, mean=asked.mean, std=asked.std) if asked else own


def _at_size(preprocess: Preprocess, was: tuple[int, int], now: tuple[int, int]) -> Preprocess:
    """The same view of a picture, for an input of another size."""
    if preprocess.resize is None:
        return preprocess
    scales = [new / old for new, old in zip(now, was, strict=True)]
    scales = scales if len(preprocess.resize) == 2 else [max(scales)]
    sides = (round(side * by) for side, by in zip(preprocess.resize, scales, strict=True))
    return replace(preprocess, resize=tuple(sides))
