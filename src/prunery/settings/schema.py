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
from typing import Any, Literal, Self

from prunery.errors import PruneryError, suggestion

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def setting(default: Any, about: str, within: str | None = None, *, binding: bool = True) -> Any:
    """A field with help text and an interval such as "[0, 1)".

    A setting that is not `binding` may differ when a run resumes.
    """
    return dataclasses.field(
        default=default, metadata={"about": about, "within": within, "binding": binding}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Kind:
    """What a setting holds, read from its annotation."""

    element: type
    choices: tuple[Any, ...]
    many: bool
    optional: bool
    # One number, or a height and a width.
    sides: bool = False


@functools.cache
def _kinds(settings: type) -> dict[str, Kind]:
    found = {}
    for name, hint in typing.get_type_hints(settings).items():
        optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
        sides = tuple[int, int] in typing.get_args(hint)
        hint = typing.get_args(hint)[0] if optional else hint
        many = typing.get_origin(hint) is tuple
        hint = typing.get_args(hint)[0] if many else hint
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        found[name] = Kind(type(choices[0]) if choices else hint, choices, many, optional, sides)
    return found


@dataclasses.dataclass(frozen=True)
class Settings:
    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check and convert loose values. Keys may have dashes or underscores."""
        named = {setting_name(key): value for key, value in values.items()}
        return cls(**{name: cls.parse_one(name, value) for name, value in named.items()})

    @classmethod
    def parse_one(cls, name: str, value: Any) -> Any:
        fields = cls.__dataclass_fields__
        if name not in fields:
            raise PruneryError(f"There is no setting {name!r}.{suggestion(name, fields)}")
        return _convert(name, value, cls.kinds()[name], fields[name].metadata["within"])

    @classmethod
    def kinds(cls) -> dict[str, Kind]:
        return _kinds(typing.cast(type, cls))

    def as_dict(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    def binding(self) -> dict[str, Any]:
        """The settings that decide a run's result."""
        values = self.as_dict()
        return {f.name: values[f.name] for f in dataclasses.fields(self) if f.metadata["binding"]}

    def with_defaults(self, **defaults: Any) -> Self:
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)


def setting_name(key: object) -> str:
    return str(key).strip().lstrip("-").replace("-", "_")


def _convert(name: str, value: Any, kind: Kind, within: str | None) -> Any:
    if value is None or (kind.optional and value in ("", "null", "~")):
        if kind.optional:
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
        sides = tuple(_convert_one(name, each, kind, within) for each in given)
        if len(sides) not in (1, 2):
            raise PruneryError(f"{flag(name)} takes one side, or a height and a width: 64x128.")
        return sides[0] if sides[0] == sides[-1] else sides
    if not kind.many:
        return _convert_one(name, value, kind, within)
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    elif hasattr(value, "tolist"):
        value = value.tolist()
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(_convert_one(name, each, kind, within) for each in values)


def _convert_one(name: str, value: Any, kind: Kind, within: str | None) -> Any:
    if not isinstance(value, str | numbers.Real | os.PathLike):
        raise PruneryError(f"{flag(name)} takes one value, not a {type(value).__name__}.")
    text = str(value)
    if kind.element is bool:
        if text.lower() not in _TRUTH:
            raise PruneryError(f"{flag(name)} is true or false, not {text!r}.")
        return _TRUTH[text.lower()]
    result = text if kind.element is str else _number(name, text, kind.element, within)
    if kind.choices and result not in kind.choices:
        known = [str(choice) for choice in kind.choices]
        raise PruneryError(
            f"{flag(name)} is one of {', '.join(known)}, not {text!r}.{suggestion(text, known)}"
        )
    return result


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
