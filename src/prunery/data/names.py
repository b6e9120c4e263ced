"""What the name of a file, a folder, a column or an array says."""

import os
import re
import unicodedata

from prunery_runtime.images.decode import SUFFIXES

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "holdout"), "test"),
}


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def part_named(name: str) -> str | None:
    """train, val or test, for names such as Training, seg_test, val2017 or TrainImages."""
    return next((SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS), None)


def class_name(text: str) -> str:
    """macOS decomposes accents in names; the same class must match across splits and machines."""
    return unicodedata.normalize("NFC", text)


def has_image_suffix(name: str | os.PathLike[str]) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def image_stem(name: str) -> str:
    """A dot that starts no image's suffix is part of the name."""
    return os.path.splitext(name)[0] if has_image_suffix(name) else name
