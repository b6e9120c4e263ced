"""A dataset's classes, and matching them to a model's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Dataset

from prunery.data.names import class_name
from prunery.data.pipelines import inherited
from prunery.data.split import Split
from prunery_runtime.errors import PruneryError, name_some

_NAMING = ("classes", "class_to_idx", "class_names", "idx_to_class")


class UnknownClassesError(PruneryError):
    """A dataset with images of classes that the model has no output for."""


def declared_names(
    dataset: Any, attributes: Sequence[str] = _NAMING, around: Sequence[int] = ()
) -> tuple[str, ...]:
    """The names of a Dataset's class numbers: its own, or those that all inside it agree on."""
    for attribute in attributes:
        if isinstance(names := inherited(dataset, attribute), Collection):
            return tuple(map(str, _by_number(names) if isinstance(names, Mapping) else names))
    joined = isinstance(dataset, ConcatDataset)
    held = dataset.datasets if joined else getattr(dataset, "__dict__", {}).values()
    inside = [each for each in held if isinstance(each, Dataset) and id(each) not in around]
    found = {declared_names(each, attributes, (*around, id(dataset))) for each in inside} - {()}
    return found.pop() if len(found) == 1 else ()


def saved_names(entries: Mapping[Any, Any]) -> tuple[str, ...]:
    """The same, from what a checkpoint holds beside its weights. A mapping is the surest."""
    names = {key: entries[key] for key in _NAMING if key in entries}
    surest = sorted(names, key=lambda key: not isinstance(names[key], Mapping))
    return declared_names(SimpleNamespace(**names), surest)


def _by_number(names: Mapping[Any, Any]) -> list[Any]:
    """From {"cat": 0} or {0: "cat"}."""
    inverse = {number: name for name, number in names.items() if isinstance(number, Integral)}
    for each in (inverse, names):
        if each.keys() == set(range(len(names))):
            return [each[number] for number in sorted(each)]
    return list(names)


def are_only_numbers(classes: Sequence[str]) -> bool:
    return tuple(classes) == tuple(map(str, range(len(classes))))


def relabel(split: Split, own: tuple[str, ...], wanted: tuple[str, ...]) -> Split:
    """Match classes by name. Classes that have only their numbers take the names in order."""
    in_order = are_only_numbers(own) and len(own) <= len(wanted) and not {*own} & {*wanted}
    if own == wanted or in_order:
        return split
    place = {class_name(name): number for number, name in enumerate(wanted)}
    numbers = torch.tensor([place.get(class_name(name), -1) for name in own])
    if unknown := [own[n] for n in split.labels[numbers[split.labels] < 0].unique().tolist()]:
        raise UnknownClassesError(
            f"The dataset has classes that the model lacks: {name_some(unknown)}. "
            f"The model's are {name_some(wanted, 12)}. Rename the others or leave them out. If "
            "they are no classes, put the images loose in one folder, which needs no labels."
        )
    return replace(split, labels=numbers[split.labels])
