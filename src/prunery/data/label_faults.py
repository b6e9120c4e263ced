"""Labels that are no class: what tools write for a missing value, and text that is damaged."""

import re
import unicodedata
from collections.abc import Collection, Iterable

# In any letter case. But no tool writes "none" or "na", and datasets have classes of those names.
_MISSING = {*"nan -nan nat null nil n/a n.a. <na> (null) (blank) undefined \\n [] {}".split()}
_MISSING_AS_SPELT = {"None", "NONE", "NA"}
_MINUS_ONE = {"-1", "-1.0"}
_PLACEHOLDER = re.compile(r"[-?._\u2013\u2014]+")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NA|[A-Z/0]+[!?])")
_LIST = re.compile(r"\[.*,.*\]|\{.*[,:].*\}")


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
