"""Flags made from a settings class, and settings made from flags."""

import argparse
import dataclasses
from typing import Any, NoReturn

from prunery.errors import PruneryError, suggestion
from prunery.paths import user_path
from prunery.settings.schema import Settings, flag
from prunery.settings.yaml_file import read_yaml


class Parser(argparse.ArgumentParser):
    """A mistake gives one message, with a suggestion, and no page of usage."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # An abbreviation that works today would break when a flag is added.
        self.allow_abbrev = False

    def error(self, message: str) -> NoReturn:
        raise PruneryError(f"{message}. See `{self.prog} --help`.")

    def refuse(self, word: str) -> NoReturn:
        hint = suggestion(word.partition("=")[0], self._option_string_actions)
        raise PruneryError(f"`{self.prog}` does not take {word}.{hint}")


def add_settings(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    parser.add_argument(
        "--out", type=user_path, metavar="DIR", help="the run folder (default: under runs/)"
    )
    parser.add_argument(
        "--config", type=user_path, metavar="FILE", help="settings as YAML; flags override them"
    )
    for field in dataclasses.fields(settings):
        kind, about = settings.kinds()[field.name], field.metadata["about"]
        if field.default not in (None, ()):
            shown = field.default if kind.many else [field.default]
            about += f" (default: {' '.join(map(str, shown))})"  # type: ignore[arg-type]
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": about.replace("%", "%%")}
        if kind.element is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            letter = {int: "N", float: "X"}.get(kind.element, "TEXT")
            options["metavar"] = "|".join(map(str, kind.choices)) or letter
            options |= {"nargs": "+", "action": "extend"} if kind.many else {}
        parser.add_argument(flag(field.name), **options)


def given_values(arguments: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    values = read_yaml(arguments.config) if arguments.config else {}
    out = values.pop("out", None)
    arguments.out = arguments.out or (out and user_path(str(out)))
    for name, value in vars(arguments).items():
        if name in settings.kinds():
            # One word may hold a whole list, with commas.
            values[name] = value[0] if isinstance(value, list) and len(value) == 1 else value
    return values
