"""Augmentation a batch at a time, on the batch's device, with a separate draw for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.data.simclr import enlarged_crop, simclr_view
from prunery.data.split import unit_scale
from prunery_runtime.images.preprocess import Preprocess

# Enlarging would blur smaller images. A crop keeps at least this share of each side.
_LEAST_ZOOMED_SIDE, _LEAST_CROP = 64, 0.6


@dataclass(frozen=True)
class Augmentation:
    crop_and_flip: bool = False
    simclr_views: int = 0
    cutout_holes: int = 0
    cutout_length: int = 16
    # Photos are then cropped and enlarged, since a pretrained net has never seen black borders.
    zooms: bool = False
    # The model's, if the crops are taken from larger squares.
    side: int | None = None


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, preprocess: Preprocess, layout: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__()
        self.layout = layout
        self.register_buffer("mean", torch.tensor(preprocess.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(preprocess.std)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        # Not `contiguous`, which leaves a single channel's strides as they are.
        return ((unit_scale(images) - self.mean) / self.std).clone(memory_format=self.layout)


def make_views(images: Tensor, how: Augmentation, normalise: Normalise) -> list[Tensor]:
    if how.simclr_views:
        views = [simclr_view(unit_scale(images)) for _ in range(how.simclr_views)]
    elif (
        how.crop_and_flip
        and how.zooms
        and (how.side or min(images.shape[2:]) >= _LEAST_ZOOMED_SIDE)
    ):
        shares = torch.empty(len(images), 1, device=images.device).uniform_(_LEAST_CROP, 1)
        views = [enlarged_crop(unit_scale(images), shares.repeat(1, 2), how.side)]
    else:
        views = [crop_and_flip(images) if how.crop_and_flip else images]
    return [cutout(normalise(view), how.cutout_holes, how.cutout_length) for view in views]


def crop_and_flip(images: Tensor) -> Tensor:
    """Pad with black by an eighth of the side (4 of 32 pixels), crop back, and mirror half."""
    count, _, height, width = images.shape
    device = images.device
    pad = max(1, round(min(height, width) / 8))
    padded = functional.pad(images, (pad,) * 4).permute(0, 2, 3, 1)
    top, left = torch.randint(2 * pad + 1, (2, count, 1), device=device)
    across = torch.arange(width, device=device)
    mirrored = torch.rand(count, 1, device=device) < 0.5
    rows = top + torch.arange(height, device=device)
    columns = left + torch.where(mirrored, width - 1 - across, across)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def cutout(images: Tensor, holes: int, length: int) -> Tensor:
    """Zero squares whose centres are uniform over the image, clipped at its border. In place."""

    def band(size: int) -> Tensor:
        start = torch.randint(size, (len(images), 1), device=images.device) - length // 2
        distance = torch.arange(size, device=images.device) - start
        return (distance >= 0) & (distance < length)

    for _ in range(holes):
        hole = band(images.shape[2])[:, None, :, None] & band(images.shape[3])[:, None, None, :]
        images.masked_fill_(hole, 0)
    return images
