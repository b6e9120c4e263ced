"""Flags made from a settings class, and settings made from flags."""

import argparse
from typing import Any, NoReturn

from prunery.runs.settings.fit import FitSettings
from prunery.runs.settings.run import ONNX_SETTINGS
from prunery.runs.settings.schema import Setting, flag
from prunery.runs.settings.yaml_file import read_yaml
from prunery.train.recipes.recipe import Recipe
from prunery.train.recipes.registry import (
    RECIPES,
    declared,
    recipe_class,
    recipes_with,
    settings_for,
)
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.errors import PruneryError, suggestion
from prunery_runtime.paths import user_path

_COMMON = """arch dataset weights pretrained pixels image_size regularize seed goal max_drop max_ms
max_size board max_ram max_flash recipe sparsity keep quantize prune pruning_rate epochs batch_size
lr""".split()
_NOT_SETTINGS = ("command", "config", "help_all", "json", "out", "overrides")


class _Formatter(argparse.HelpFormatter):
    """Of one width on any terminal, with an example's lines left as they are."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=80)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if "\n" in text else super()._fill_text(text, width, indent)


class Parser(argparse.ArgumentParser):
    """A mistake gives one message, with a suggestion, and no page of usage."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.formatter_class = _Formatter
        # An abbreviation that works today would break when a flag is added.
        self.allow_abbrev = False

    def error(self, message: str) -> NoReturn:
        raise PruneryError(f"{message}. See `{self.prog} --help`.")

    def refuse(self, word: str) -> NoReturn:
        hint = suggestion(word.partition("=")[0], self._option_string_actions)
        raise PruneryError(f"`{self.prog}` does not take {word}.{hint}")


def add_settings(parser: Parser, command: str, papers: bool, everything: bool) -> None:
    """Without `everything`, the help shows only the flags that most runs need."""
    _add_files(parser)
    groups: dict[str, Any] = {}
    every, recipes = declared(command, papers), RECIPES[command]
    for name in dict.fromkeys([*(name for name in _COMMON if name in every), *every]):
        options = _options(every[name])
        group: Any = parser
        if not everything and name not in _COMMON:
            options["help"] = argparse.SUPPRESS
        if everything and len(takers := recipes_with(command, name)) < len(recipes):
            title = f"with {flag(recipe_class(command, takers[0]).chosen_by)} {', '.join(takers)}"
            group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        group.add_argument(flag(name), dest=name, **options)
    for name in recipes if everything and command == "prune" else ():
        recipe = recipe_class(command, name)
        defaults = ", ".join(
            f"{flag(n)[2:]}={v}" for n, v in recipe().defaults().items() if n != "recipe"
        )
        parser.add_argument_group(f"--recipe {name}", f"{recipe.about}. Defaults: {defaults}.")


def add_fit_settings(parser: Parser) -> None:
    parser.usage = "%(prog)s PHOTOS [options]"
    for name, setting in FitSettings.declared().items():
        if name in FitSettings.positional:
            options: dict[str, Any] = _options(setting) | {"metavar": "PHOTOS", "nargs": "?"}
            parser.add_argument(name, **options)
        else:
            parser.add_argument(flag(name), dest=name, **_options(setting))
    _add_files(parser)


def _add_files(parser: Parser) -> None:
    add = parser.add_argument
    add("--out", type=user_path, metavar="DIR", help="the run folder (default: under runs/)")
    add("--config", type=user_path, metavar="FILE", help="settings as YAML; flags override them")


def add_onnx_settings(parser: Parser) -> None:
    group, every = parser.add_argument_group("for an ONNX file"), TrainSettings.declared()
    for name in ONNX_SETTINGS:
        group.add_argument(flag(name), **_options(every[name]))


def _options(setting: Setting) -> dict[str, Any]:
    about = setting.about
    if setting.choices and not setting.many:
        about += f": {', '.join(map(str, setting.choices))}"
    if setting.default not in (None, (), "") and setting.default is not False:
        shown = setting.default if setting.many else [setting.default]
        about += f" (default: {' '.join(map(str, shown))})"
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": about.replace("%", "%%")}
    if setting.element is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    options["metavar"] = {int: "N", float: "X"}.get(setting.element, "TEXT")
    return options | ({"nargs": "+", "action": "extend"} if setting.many else {})


def given_settings(arguments: argparse.Namespace) -> TrainSettings | Recipe | FitSettings:
    values = read_yaml(arguments.config) if arguments.config else {}
    out = values.pop("out", None)
    arguments.out = arguments.out or (out and user_path(str(out)))
    typed = {n: v for n, v in vars(arguments).items() if n not in _NOT_SETTINGS}
    for name, value in typed.items():
        # One word may hold a whole list, with commas.
        values[name] = value[0] if isinstance(value, list) and len(value) == 1 else value
    if arguments.command == FitSettings.command:
        return FitSettings.parse(values)
    return settings_for(arguments.command, values, typed)
