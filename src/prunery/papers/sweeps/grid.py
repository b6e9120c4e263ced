"""What a sweep asks for: each run's settings from a grid file, and the record of them."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prunery.runs.folder import read_versioned, write_versioned
from prunery.runs.settings.run import Start
from prunery.runs.settings.schema import Setting, parse_values, setting_name
from prunery.runs.settings.yaml_file import read_yaml
from prunery.train.recipes.recipe import Recipe
from prunery.train.recipes.registry import declared, settings_for, warn_of_ignored
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.errors import PruneryError, suggestion

MAX_RUNS = 20_000
_SECTIONS = {"command": str, "base": dict, "axes": dict, "exceptions": list, "seeds": list}
Values = dict[str, Any]


def expand(path: Path, overrides: Mapping[str, str]) -> list[TrainSettings | Recipe]:
    """Each run's request. Later wins: base, axes, exceptions, overrides."""
    grid = _read_grid(path)
    command = grid["command"] or "prune"
    every = declared(command)
    base, axes, forced = _named(grid["base"]), _named(grid["axes"]), _named(overrides)
    if "seeds" in forced:
        forced["seed"] = forced.pop("seeds")
    axes["seed"] = grid["seeds"] or axes.pop("seed", None) or [base.get("seed", 1)]
    for name in axes.keys() & forced.keys():
        axes[name] = forced.pop(name).split(",")
    choices = [_choices(name, values) for name, values in axes.items()]
    if math.prod(map(len, choices)) > MAX_RUNS:
        raise PruneryError(f"{path} has over {MAX_RUNS:,} runs, the limit for a grid.")
    exceptions = [_exception(each) for each in grid["exceptions"]]
    unused, runs = set(range(len(exceptions))), []
    for picks in itertools.product(*choices):
        cell = base | {name: value for pick in picks for name, value in pick.items()}
        parsed, values, skipped = parse_values(cell | forced, every), cell, False
        for number, (when, changes) in enumerate(exceptions):
            if all(_matches(parsed, every, name, wanted) for name, wanted in when.items()):
                unused.discard(number)
                values, skipped = values | (changes or {}), skipped or changes is None
        runs += [] if skipped else [settings_for(command, values | forced)]
    if unused and not overrides:
        raise PruneryError(
            f"The exception for {exceptions[min(unused)][0]} matches no cell of {path}."
        )
    if any(settings.seed == 0 for settings in runs):
        raise PruneryError("A grid's seeds start at 1: seed 0 would draw a new one for each run.")
    # No model has been read, so this is as the settings alone suggest.
    warn_of_ignored(_named(overrides), *(run.resolve(Start()) for run in runs))
    return runs


def _read_grid(path: Path) -> Values:
    grid = read_yaml(path)
    for name, value in grid.items():
        if name not in _SECTIONS:
            hint = suggestion(name, _SECTIONS) or " Settings go under `base`."
            raise PruneryError(f"{path} has {name!r}; a grid has {', '.join(_SECTIONS)}.{hint}")
        if name == "seeds" and isinstance(value, str):
            grid[name] = value.split(",")
        elif value is not None and not isinstance(value, _SECTIONS[name]):
            shape = {str: "one word", dict: "lines of `name: value`", list: "a list"}[
                _SECTIONS[name]
            ]
            raise PruneryError(f"`{name}` in {path} must be {shape}.")
    grid = {name: grid.get(name) or kind() for name, kind in _SECTIONS.items()}
    if grid["command"] not in ("", "prune", "train"):
        raise PruneryError(f"`command` in {path} is prune or train, not {grid['command']!r}.")
    if not grid["base"] and not grid["axes"]:
        raise PruneryError(f"{path} has neither `base` nor `axes`.")
    return grid


def _named(values: Mapping[Any, Any]) -> Values:
    return {setting_name(name): value for name, value in values.items()}


def _choices(name: str, values: Any) -> list[Values]:
    """A value that is itself a mapping moves several settings together."""
    if not isinstance(values, list) or not values:
        raise PruneryError(f"The axis {name} must be a list of values, such as [a, b].")
    return [_named(value) if isinstance(value, dict) else {name: value} for value in values]


def _exception(entry: Any) -> tuple[Values, Values | None]:
    """What a cell must have, and what it then gets; None skips it."""
    if isinstance(entry, dict) and isinstance(entry.get("when"), dict) and len(entry) == 2:
        if isinstance(entry.get("set"), dict):
            return _named(entry["when"]), _named(entry["set"])
        if str(entry.get("skip")).lower() in ("true", "yes"):
            return _named(entry["when"]), None
    raise PruneryError("An exception has `when: {...}`, and either `set: {...}` or `skip: true`.")


def _matches(given: Values, every: dict[str, Setting], name: str, wanted: Any) -> bool:
    """Compared as parsed values, so that 5e-4 equals 0.0005. A list means any of its values."""
    options = wanted if isinstance(wanted, list) else [wanted]
    parsed = [parse_values({name: each}, every).get(name) for each in options]
    implied = name == "pretrained" and "pretrained_weights" in given
    return (implied or given.get(name, every[name].default)) in parsed


def read_overrides(pairs: list[str], flags: list[str]) -> dict[str, str]:
    """From `--set name=value`, and from flags as `prune` and `train` take them."""
    values: dict[str, list[str]] = {}
    name = None
    for word in flags:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            values[name] = [value] if value else []
        elif name is None:
            raise PruneryError(f"`prunery sweep` does not take {word}.")
        else:
            values[name].append(word)
    overrides = {
        name if words else name.removeprefix("no-"): ",".join(words)
        or str(not name.startswith("no-"))
        for name, words in values.items()
    }
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise PruneryError(f"--set takes NAME=VALUE, not {malformed[0]!r}.")
    return overrides | dict(pair.split("=", 1) for pair in pairs)


class Manifest:
    """Runs by key, from every grid that has used this folder, and why some of them failed."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "sweep.json"
        cure = "Delete it and run the sweep again: no finished run is lost."
        stored = read_versioned(self.path, cure=cure) if self.path.exists() else {}
        self.runs: dict[str, dict[str, Any]] = stored.get("runs", {})
        self.failures: dict[str, str] = stored.get("failures", {})

    def write(self) -> None:
        write_versioned(self.path, {"runs": self.runs, "failures": self.failures})
