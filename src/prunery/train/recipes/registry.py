"""The recipes of each command, and the way from loose values to the request for a run."""

import importlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal, overload

from prunery.runs.settings.schema import Setting, flag, parse_values, setting_name
from prunery.train.recipes.recipe import Recipe
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.errors import PruneryError, PruneryWarning

# For each command, a recipe's name and its class. The first is the default. They are imported
# when needed, so that only a command that uses a paper loads it.
RECIPES = {
    "prune": {
        "straight-through": "train.recipes.straight_through:StraightThrough",
        "filters": "train.recipes.filters:Filters",
        "iterative": "papers.bacp:Iterative",
        "bacp": "papers.bacp:Bacp",
        "ce-only": "papers.bacp:CrossEntropyOnly",
    },
    "train": {
        "none": "train.recipes.training:TrainSettings",
        "soft_filter": "papers.soft_filter:SoftFilter",
    },
}


def recipe_class(command: str, name: str) -> Any:
    module, _, attribute = RECIPES[command][name].partition(":")
    return getattr(importlib.import_module(f"prunery.{module}"), attribute)


def is_from_a_paper(command: str, name: str | None) -> bool:
    return RECIPES.get(command, {}).get(name or "", "").startswith("papers.")


def declared(command: str, papers: bool = True) -> dict[str, Setting]:
    """Every setting that the command takes, with any recipe or with any but the papers'."""
    every: dict[str, Setting] = {}
    for name in RECIPES[command]:
        if papers or not is_from_a_paper(command, name):
            kind = recipe_class(command, name)
            every |= kind.declared()
    choices = tuple(RECIPES[command])
    every[kind.chosen_by] = replace(every[kind.chosen_by], default=choices[0], choices=choices)
    return every


def recipes_with(command: str, setting: str) -> list[str]:
    return [name for name in RECIPES[command] if setting in recipe_class(command, name).declared()]


def declared_for(command: str, names: Collection[str]) -> dict[str, Setting]:
    """With the papers' settings only if `names` go beyond the others."""
    own = declared(command, papers=False)
    return own if own.keys() >= set(map(setting_name, names)) else declared(command)


@overload
def settings_for(
    command: Literal["prune"], values: Mapping[str, Any], typed: Collection[str] | None = None
) -> Recipe: ...
@overload
def settings_for(
    command: str, values: Mapping[str, Any], typed: Collection[str] | None = None
) -> TrainSettings | Recipe: ...
def settings_for(
    command: str, values: Mapping[str, Any], typed: Collection[str] | None = None
) -> TrainSettings | Recipe:
    """A request, parsed and checked, from flags, YAML or keywords."""
    every = declared_for(command, values)
    given = parse_values(values, every)
    chosen_by = Recipe.chosen_by if command == "prune" else TrainSettings.chosen_by
    kind = recipe_class(command, given.get(chosen_by, every[chosen_by].default))
    for name, value in given.items():
        if name in kind.declared() or value == every[name].neutral_value:
            continue
        if name in ("sparsity", "keep"):
            amount = flag(kind.amount_name)
            raise PruneryError(f"--recipe {kind.name} takes {amount}, not {flag(name)}.")
        if every[name].essential:
            raise PruneryError(
                f"--recipe {kind.name} does not take {flag(name)}, which applies to "
                f"{', '.join(recipes_with(command, name))}."
            )
    return kind.request(given, typed=None if typed is None else frozenset(typed))


def warn_of_ignored(typed: Collection[str], *runs: TrainSettings | Recipe) -> None:
    """Name each given setting that none of the resolved `runs` uses. A file may hold every
    setting, so one that was not `typed` passes at its default."""
    for name in dict.fromkeys(name for run in runs for name in run.given):
        reasons = [_why_ignored(run, name, name in typed) for run in runs if name in run.given]
        if all(reasons):
            warnings.warn(f"{flag(name)} has no effect {reasons[0]}.", PruneryWarning, stacklevel=2)


def _why_ignored(run: TrainSettings | Recipe, name: str, typed: bool) -> str | None:
    if name in run.declared():
        return run.unused().get(name) if typed or run.given[name] != run.default_of(name) else None
    if not typed and run.given[name] == declared_for(run.command, [name])[name].neutral_value:
        return None
    takers = ", ".join(recipes_with(run.command, name))
    if isinstance(run, Recipe):
        return f"with --recipe {run.name}; it applies to {takers}"
    return f"without --prune {takers}"
