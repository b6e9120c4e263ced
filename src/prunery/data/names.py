"""What the name of a file, a folder, a column, an array or a class says."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable

from prunery_runtime.images.decode import SUFFIXES

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "holdout"), "test"),
}
# What tools write for a missing label, in any letter case. But none writes "none" or "na", and
# datasets have classes of those names.
_MISSING = {*"nan -nan nat null nil n/a n.a. <na> (null) (blank) undefined \\n [] {}".split()}
_MISSING_AS_SPELT = {"None", "NONE", "NA"}
_MINUS_ONE = {"-1", "-1.0"}
_PLACEHOLDER = re.compile(r"[-?._\u2013\u2014]+")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NA|[A-Z/0]+[!?])")
_LIST = re.compile(r"\[.*,.*\]|\{.*[,:].*\}")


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


def plain_number(cell: str) -> str:
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", cell)
    return number[1] if number else cell


def label_faults(labels: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """What is wrong with each label that is no class, unless the model is `known` to have it."""
    names = set(labels)
    # As in a set of characters, where - and ? are classes like + and !.
    signs = bool(names & {*"+!=*(),"})
    faults = {}
    for name in names.difference(known):
        if _is_blank(name):
            faults[name] = "has no label"
        elif any(unicodedata.category(letter) == "Cc" for letter in name):
            faults[name] = f"has the label {name[:40]!r}, with a line break or a control character"
        elif _LIST.fullmatch(name):
            faults[name] = f"has the labels {name[:40]}, and prunery takes one label an image"
        elif (
            name.lower() in _MISSING
            or name in _MISSING_AS_SPELT
            or _SPREADSHEET_ERROR.fullmatch(name)
            or (_PLACEHOLDER.fullmatch(name) and not signs)
            # Hugging Face's mark for no label. Beside 1 alone, it is the other of two classes.
            or (name in _MINUS_ONE and names - _MINUS_ONE not in ({"1"}, {"1.0"}, {"+1"}))
        ):
            faults[name] = (
                f"has {name!r} in place of a label (if that is a class, name them all in --classes)"
            )
    return faults


def _is_blank(name: str) -> bool:
    return all(letter.isspace() or unicodedata.category(letter) == "Cf" for letter in name)
