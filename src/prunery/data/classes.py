"""Matching a dataset's classes to a model's."""

from dataclasses import replace

import torch

from prunery.data.split import Split
from prunery.data.tree import class_name
from prunery.errors import PruneryError, name_some


def relabel(split: Split, own: tuple[str, ...], wanted: tuple[str, ...]) -> Split:
    """Match classes by name. Classes that have only their numbers take the names in order."""
    numbered = tuple(map(str, range(len(own))))
    if own == wanted or (own == numbered and len(own) <= len(wanted) and not {*own} & {*wanted}):
        return split
    place = {class_name(name): number for number, name in enumerate(wanted)}
    numbers = torch.tensor([place.get(class_name(name), -1) for name in own])
    if unknown := [own[n] for n in split.labels[numbers[split.labels] < 0].unique().tolist()]:
        raise PruneryError(
            f"The dataset has classes that the model lacks: {name_some(unknown)}. "
            f"The model's are {name_some(wanted, 12)}."
        )
    return replace(split, labels=numbers[split.labels])
