"""Declaring a setting, and checking a value given for it as a flag, in YAML or as a keyword."""

import dataclasses
import functools
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from prunery_runtime.errors import PruneryError, suggestion

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_BYTES_IN = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
# Keywords in Python.
_FLAG_WORDS = {"goal": "for", "from_run": "from"}

# In place of an interval: a whole number of bytes, which may be written with a unit.
BYTES = "bytes"


def setting(
    default: Any,
    about: str,
    within: str | None = None,
    *,
    binding: bool = True,
    essential: bool = False,
) -> Any:
    """A field with help text and an interval such as "[0, 1)". `defaults` may fill in a None.

    A setting that is not `binding` may differ when a run resumes. One that is `essential` is
    refused by a recipe that lacks it, where any other gets a warning.
    """
    options = {"about": about, "within": within, "binding": binding, "essential": essential}
    return dataclasses.field(default=default, metadata=options)


def flag(name: str) -> str:
    return "--" + _FLAG_WORDS.get(name, name).replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Setting:
    """What `setting` declared, and what the annotation says that it holds."""

    name: str
    default: Any
    about: str
    within: str | None
    binding: bool
    essential: bool
    element: type
    choices: tuple[Any, ...]
    many: bool
    # One number, or a height and a width.
    sides: bool

    def parse(self, value: Any) -> Any:
        return _convert(self, value)

    @property
    def neutral_value(self) -> Any:
        """The value that asks nothing of a recipe that lacks the setting."""
        can_be_zero = (self.within or "").startswith("[0,")
        return 0 if self.essential and can_be_zero else self.default


@functools.cache
def declared_in(settings: type) -> dict[str, Setting]:
    found, hints = {}, typing.get_type_hints(settings)
    for field in (each for each in dataclasses.fields(settings) if each.metadata):
        hint = hints[field.name]
        sides = tuple[int, int] in typing.get_args(hint)
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        many = typing.get_origin(hint) is tuple
        hint = typing.get_args(hint)[0] if many else hint
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        found[field.name] = Setting(
            field.name,
            field.default,
            element=type(choices[0]) if choices else hint,
            choices=choices,
            many=many,
            sides=sides,
            **field.metadata,
        )
    return found


def parse_values(values: Mapping[str, Any], declared: Mapping[str, Setting]) -> dict[str, Any]:
    """Check and convert loose values, and leave out blank ones. Keys may have dashes."""
    parsed = {}
    for name, value in {setting_name(key): value for key, value in values.items()}.items():
        if name not in declared:
            raise PruneryError(f"There is no setting {name!r}.{suggestion(name, declared)}")
        parsed[name] = declared[name].parse(value)
    return {name: value for name, value in parsed.items() if value is not None}


def setting_name(key: object) -> str:
    word = str(key).strip().lstrip("-").replace("-", "_")
    return next((name for name, each in _FLAG_WORDS.items() if each == word), word)


def _convert(kind: Setting, value: Any) -> Any:
    name = kind.name
    if value is None or (kind.default is None and value in ("", "null", "~")):
        if kind.default is None:
            return None
        if "none" not in kind.choices:
            raise PruneryError(f"{flag(name)} needs a value.")
        value = "none"
    if kind.sides:
        given = (
            value
            if isinstance(value, list | tuple)
            else re.split(r"[x\u00d7X, ]+", str(value).strip())
        )
        sides = tuple(_convert_one(kind, each) for each in given)
        if len(sides) not in (1, 2):
            raise PruneryError(f"{flag(name)} takes one side, or a height and a width: 64x128.")
        return sides[0] if sides[0] == sides[-1] else sides
    if not kind.many:
        return _convert_one(kind, value)
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    elif hasattr(value, "tolist"):
        value = value.tolist()
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(_convert_one(kind, each) for each in values)


def _convert_one(kind: Setting, value: Any) -> Any:
    name, within = kind.name, kind.within
    if not isinstance(value, str | numbers.Real | os.PathLike):
        raise PruneryError(f"{flag(name)} takes one value, not a {type(value).__name__}.")
    text = str(value)
    if kind.element is bool:
        if text.lower() not in _TRUTH:
            raise PruneryError(f"{flag(name)} is true or false, not {text!r}.")
        return _TRUTH[text.lower()]
    if within == BYTES:
        return _bytes(name, text)
    result = text if kind.element is str else _number(name, text, kind.element, within)
    if kind.choices and result not in kind.choices:
        known = [str(choice) for choice in kind.choices]
        raise PruneryError(
            f"{flag(name)} is one of {', '.join(known)}, not {text!r}.{suggestion(text, known)}"
        )
    return result


def _bytes(name: str, text: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?((?:[kmg]i?)?)b?", text.strip().lower())
    count = math.floor(round(float(size[1]) * _BYTES_IN[size[2]], 3)) if size else 0
    if not count:
        raise PruneryError(f"{flag(name)} takes a size such as 100KB or 1.5MB, not {text!r}.")
    return count


def _number(name: str, text: str, element: type, within: str | None) -> float:
    is_fraction = within is not None and within[1:-1] == "0, 1"
    percent = re.fullmatch(r"(\d+(?:\.\d+)?) ?%?", text)
    hint = ""
    if is_fraction and percent and 1 < float(percent[1]) < 100:
        hint = f" It is a fraction: for {percent[1]}%, write {float(percent[1]) / 100:.10g}."
    try:
        number = float(text)
    except ValueError:
        raise PruneryError(f"{flag(name)} takes a number, not {text!r}.{hint}") from None
    if not math.isfinite(number) or (element is int and not number.is_integer()):
        wanted = "a whole number" if element is int else "a finite number"
        raise PruneryError(f"{flag(name)} takes {wanted}, not {text!r}.")
    if within:
        low, high = (float(end) for end in within[1:-1].split(","))
        too_low = number < low or (within[0] == "(" and number == low)
        if too_low or number > high or (within[-1] == ")" and number == high):
            bounds = f"{'above' if within[0] == '(' else 'at least'} {low:.10g}"
            if math.isfinite(high):
                bounds += f" and {'below' if within[-1] == ')' else 'at most'} {high:.10g}"
            raise PruneryError(f"{flag(name)} must be {bounds}, not {text}.{hint}")
    return element(number)
