"""The recipes, and the way from loose values to the settings of a run."""

import importlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal, overload

from prunery.runs.settings import first_release
from prunery.runs.settings.schema import Setting, flag, parse_values
from prunery.runs.settings.train import TrainSettings
from prunery.train.recipes.recipe import Recipe
from prunery_runtime.errors import PruneryError, PruneryWarning

# A recipe's class and its file. The first is the default.
_REGISTERED = {
    "StraightThrough": "train.recipes.straight_through",
    "Filters": "train.recipes.filters",
    "Iterative": "papers.bacp",
    "Bacp": "papers.bacp",
    "CrossEntropyOnly": "papers.bacp",
}
_CLASSES = [
    getattr(importlib.import_module(f"prunery.{module}"), name)
    for name, module in _REGISTERED.items()
]
RECIPES: dict[str, type[Recipe]] = {each.name: each for each in _CLASSES}


def declared(command: str) -> dict[str, Setting]:
    """Every setting that the command takes, with any recipe."""
    if command == "train":
        return TrainSettings.declared()
    every = {name: each for kind in RECIPES.values() for name, each in kind.declared().items()}
    choices = tuple(RECIPES)
    return every | {"recipe": replace(every["recipe"], default=choices[0], choices=choices)}


def recipes_with(name: str) -> list[str]:
    return [recipe for recipe, kind in RECIPES.items() if name in kind.declared()]


@overload
def settings_for(command: Literal["prune"], values: Mapping[str, Any]) -> Recipe: ...
@overload
def settings_for(command: str, values: Mapping[str, Any]) -> TrainSettings | Recipe: ...
def settings_for(command: str, values: Mapping[str, Any]) -> TrainSettings | Recipe:
    """Checked and resolved, from flags, YAML or keywords."""
    every = declared(command)
    given = parse_values(values, every)
    if command == "train":
        return TrainSettings.resolve(given)
    kind = RECIPES[given.get("recipe", every["recipe"].default)]
    for name, value in given.items():
        if name in kind.declared() or value == first_release.UNUSED.get(name):
            continue
        if name in {each.amount_name for each in RECIPES.values()}:
            amount = flag(kind.amount_name)
            raise PruneryError(f"--recipe {kind.name} takes {amount}, not {flag(name)}.")
        if every[name].essential:
            raise PruneryError(
                f"--recipe {kind.name} does not take {flag(name)}, which applies to "
                f"{', '.join(recipes_with(name))}."
            )
    return kind.resolve(given)


def warn_of_ignored(typed: Collection[str], *runs: TrainSettings | Recipe) -> None:
    """Name each given setting that none of `runs` uses. A file may hold every setting, so one
    that was not `typed` passes at its default."""
    for name in dict.fromkeys(name for run in runs for name in run.given):
        reasons = [_why_ignored(run, name, name in typed) for run in runs if name in run.given]
        if all(reasons):
            warnings.warn(f"{flag(name)} has no effect {reasons[0]}.", PruneryWarning, stacklevel=3)


def _why_ignored(run: TrainSettings | Recipe, name: str, typed: bool) -> str | None:
    if isinstance(run, Recipe) and name not in run.declared():
        reason = f"with --recipe {run.name}; it applies to {', '.join(recipes_with(name))}"
        return reason if typed or run.given[name] != first_release.UNUSED.get(name) else None
    reason = run.unused().get(name, "")
    return reason if reason and (typed or run.given[name] != run.default_of(name)) else None
