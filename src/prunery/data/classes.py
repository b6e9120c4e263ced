"""A dataset's classes, and matching them to a model's."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from prunery.data.names import class_name
from prunery.data.selection import Selection
from prunery_runtime.errors import PruneryError, name_some

Images = TypeVar("Images", bound=Selection)


class UnknownClassesError(PruneryError):
    """A dataset with images of classes that the model has no output for."""


def are_only_numbers(classes: Sequence[str]) -> bool:
    return tuple(classes) == tuple(map(str, range(len(classes))))


def relabel(split: Images, own: tuple[str, ...], wanted: tuple[str, ...]) -> Images:
    """Match classes by name. Classes that have only their numbers take the names in order."""
    in_order = are_only_numbers(own) and len(own) <= len(wanted) and not {*own} & {*wanted}
    if own == wanted or in_order:
        return split
    place = {class_name(name): number for number, name in enumerate(wanted)}
    numbers = np.array([place.get(class_name(name), -1) for name in own])
    if unknown := [own[n] for n in sorted({*split.labels.tolist()}) if numbers[n] < 0]:
        raise UnknownClassesError(
            f"The dataset has classes that the model lacks: {name_some(unknown)}. "
            f"The model's are {name_some(wanted, 12)}. Rename the others or leave them out. If "
            "they are no classes, put the images loose in one folder, which needs no labels."
        )
    return split.renumbered(numbers)
