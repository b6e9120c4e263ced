"""The class names that a torch Dataset or a checkpoint declares."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from types import SimpleNamespace
from typing import Any

from torch.utils.data import ConcatDataset, Dataset

from prunery.data.pipelines import inherited

_NAMING = ("classes", "class_to_idx", "class_names", "idx_to_class")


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
