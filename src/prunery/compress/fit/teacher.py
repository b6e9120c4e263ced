"""Labelling more photos with a large frozen net and a linear head."""

import torch
from torch import Tensor

from prunery.compress.fit.building import Builder
from prunery.data.split import Split, at_side
from prunery.importers.models.build import build_model, pretrained_state
from prunery.importers.models.weights import State
from prunery.terminal import say
from prunery.train.linear_probe import fit_classifier
from prunery_runtime.errors import PruneryError

# DINOv2-small, under Apache-2.0, on eight patches a side.
TEACHER_ARCH, _SIDE = "timm:vit_small_patch14_dinov2.lvd142m", 112
_SHARE_OF_THE_TIME, _AT_ONCE = 0.2, 128
# Of each class's photos, the surest.
_SHARE_KEPT = 0.8


def teachers_weights() -> State:
    try:
        return pretrained_state(TEACHER_ARCH, None)
    except PruneryError:
        command = f"hf download timm/{TEACHER_ARCH.partition(':')[2]}"
        raise PruneryError(f"--unlabelled needs a teacher, which `{command}` fetches.") from None


def teachers_labels(builder: Builder, photos: Split) -> list[int]:
    """A class for each photo, or -1. All are -1 unless it beats the baseline in validation."""
    labels, clock = torch.full((len(photos),), -1), builder.clock
    ends, feed = (1 - _SHARE_OF_THE_TIME) * clock.left, builder.photos.feed(_SIDE)
    weights = builder.backbones[TEACHER_ARCH]
    teacher = build_model(TEACHER_ARCH, len(feed.data.classes), feed.data.shape, pretrained=weights)
    fit_classifier(teacher.to(feed.hardware.device), feed)
    accuracy, baseline = feed.validation_accuracy(teacher), builder.measurements.baseline_accuracy
    say(f"The teacher scores {accuracy:.1f}% in validation, and the baseline {baseline:.1f}%.")
    if accuracy <= baseline:
        return labels.tolist()
    order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))
    scores: list[Tensor] = []
    for some in order.split(_AT_ONCE):
        if not scores or clock.left > ends:
            scores.append(feed.scores(teacher, at_side(photos, _SIDE).select(some)))
    sureness, found = torch.cat(scores).softmax(1).max(1)
    for label in found.unique():
        own = (found == label).nonzero()[:, 0]
        surest = own[sureness[own].argsort(descending=True)[: round(_SHARE_KEPT * len(own))]]
        labels[order[surest]] = label
    return labels.tolist()


def with_taught(train: Split, photos: Split, labels: list[int]) -> Split:
    """`train`, and those of `photos` that have a label."""
    taught = torch.tensor(labels)
    more = photos.select(taught >= 0)

    def read(rows: list[int]) -> Tensor:
        places = ((train, row) if row < len(train) else (more, row - len(train)) for row in rows)
        return torch.cat([split.images(torch.tensor([at])) for split, at in places])

    return Split.whole(read, torch.cat([train.labels, taught[taught >= 0]]))
