"""Images without labels: the dense model's answers stand in for them."""

from collections import Counter
from dataclasses import replace

import torch
from torch import nn

from prunery.data.dataset import Data
from prunery.importers.models.answers import answers, probe_images
from prunery.importers.models.hugging_face import module_labels
from prunery.importers.models.surgery import weighted_layers
from prunery.importers.models.weights import State
from prunery.importers.models.working_copy import copy_of
from prunery.runs.settings.run import RunSettings
from prunery.train.feed import Feed
from prunery.train.recipes.recipe import Distilling, Recipe
from prunery.train.recipes.registry import recipes_with
from prunery_runtime.errors import PruneryError
from prunery_runtime.images.preprocess import ImageShape


def require_teacher(settings: RunSettings, trained: bool) -> None:
    if not isinstance(settings, Recipe):
        fault = f"`{settings.command}` needs them"
    elif not trained:
        fault = "there is no model trained on the task to teach instead. Give one with --weights"
    elif settings.given.get("dense_epochs"):
        fault = "dense training needs them. Give --dense-epochs 0"
    elif not isinstance(settings, Distilling):
        others = ", ".join(recipes_with("prune", "distill"))
        fault = f"--recipe {settings.name} needs them. Choose one that distils ({others})"
    else:
        return
    raise PruneryError(
        f"{settings.dataset} has no labels, and {fault}. Labels come from class folders, such as "
        "cat/1.jpg, or from a CSV of image and label."
    )


def teachers_classes(model: nn.Module, shape: ImageShape, start: State | None) -> tuple[str, ...]:
    """One for each output that the model will have once its classifier is that of `start`."""
    count = answers(model, probe_images(torch.zeros(1, *shape))).shape[1]
    head = torch.as_tensor([*weighted_layers(model).values()][-1].weight).shape
    if start is not None and head[0] == count:
        # By shape, since a checkpoint may give its layers other names.
        others = Counter(each.shape for each in model.state_dict().values()) - Counter([head])
        left = Counter(each.shape for each in start.values()) - others
        counts = {each[0] for each in left if each[1:] == head[1:]}
        if len(counts) != 1:
            raise PruneryError(
                "Neither the images nor the weights show how many classes the model has. "
                "Name them with --classes."
            )
        (count,) = counts
    if len(names := module_labels(model)) == count > 1:
        return names
    # A single output speaks for the second of two classes.
    return tuple(map(str, range(max(2, count))))


def labelled_by(model: nn.Module, feed: Feed) -> Data:
    data = feed.data
    if data.self_normalised:
        raise PruneryError(
            "Nothing says how the model's pixels are normalised, and images without labels cannot "
            "show it. Give the --mean and --std that it was trained with (0 and 1 for none)."
        )
    teacher = copy_of(model).to(feed.hardware.device)
    train, val, test = (
        replace(split, labels=feed.predict(teacher, split))
        for split in (data.train, data.val, data.test)
    )
    return replace(data, train=train, val=val, test=test)
