"""A run's start from a Hugging Face model, which keeps its classifier if that suits the dataset."""

from dataclasses import replace
from pathlib import Path

from prunery.data.names import class_name
from prunery.data.selection import Source
from prunery.importers.models import hugging_face
from prunery.importers.models.hugging_face import Card
from prunery.importers.models.key_names import State
from prunery.runs.settings.run import RunSettings
from prunery.terminal import say
from prunery_runtime.errors import PruneryError, name_some


def read_card(settings: RunSettings) -> Card | None:
    if not hugging_face.is_arch(settings.arch):
        return None
    card = hugging_face.read_card(settings.arch)
    if not (card.preprocess or settings.mean or Path(settings.weights or "-").is_dir()):
        raise PruneryError(
            f"{settings.arch} has no preprocessor_config.json, or one that does more than resize, "
            "crop and normalise. Save such an image processor beside it, or give --image-size, "
            "--mean and --std."
        )
    return replace(card, labels=()) if settings.pretrained else card


def are_among_labels(source: Source, card: Card) -> bool:
    """Classes that have only their numbers must be as many as the labels."""
    own, labels = source.names or source.classes, set(map(class_name, card.labels))
    if not own:
        return bool(labels)
    if not card.named or (len(own) != len(labels) and source.names):
        return False
    return set(map(class_name, own)) <= labels or own == tuple(map(str, range(len(labels))))


def published_start(
    settings: RunSettings, card: Card, classes: tuple[str, ...]
) -> tuple[State | None, State | None]:
    """Its weights as a trained start, or else as a backbone."""
    state = hugging_face.published_state(settings.arch)
    as_many = len(classes) == len(card.labels) > 0
    moved = [new for new, own in zip(classes, card.labels, strict=False) if new != own]
    if as_many and card.named and settings.classes and {*moved} & {*card.labels}:
        raise PruneryError(
            f"--classes would give outputs of {settings.arch} each other's names. Its own order is "
            f"{name_some(card.labels, 12)}. Keep to that, or leave --classes out."
        )
    if as_many and (classes == card.labels or settings.classes or not card.named):
        return state, None
    why = f"its classes ({name_some(card.labels, 3)}) are not the dataset's"
    cure = " To keep its own, name the dataset's classes in its order with --classes."
    say(
        f"{settings.arch} gets a new classifier, since {why if card.labels else 'it has none'}."
        f"{cure if as_many else ''}"
    )
    return None, state
