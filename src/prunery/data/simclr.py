"""SimCLR's view of a batch of images on a scale of 0 to 1."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_CROP_TRIES = 10


def simclr_view(images: Tensor) -> Tensor:
    images = _resized_crop_and_flip(images)
    images = torch.where(_uniform(images, 0, 1) < 0.8, _colour_jitter(images), images)
    images = torch.where(_uniform(images, 0, 1) < 0.2, grey(images), images)
    return blur(images, _uniform(images, 0.1, 2.0))


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(images), 1, 1, 1, device=images.device).uniform_(low, high)


def _resized_crop_and_flip(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    draws = torch.rand(2, count, _CROP_TRIES, device=images.device)
    area = 0.2 + 0.8 * draws[0]
    ratio = torch.exp((2 * draws[1] - 1) * math.log(4 / 3)) * height / width
    sides = torch.stack([(area * ratio).sqrt(), (area / ratio).sqrt()], dim=2)
    # As torchvision does, take the first draw that fits inside the image.
    first = (sides <= 1).all(2).int().argmax(1)
    sides = sides[torch.arange(count, device=images.device), first].clamp(max=1)
    return enlarged_crop(images, sides)


def enlarged_crop(images: Tensor, sides: Tensor, square: int | None = None) -> Tensor:
    """A part of each image, anywhere in it, and mirrored for half. `sides` are shares of its
    width and height. It comes at the image's size, or with the side `square`."""
    centre = (2 * torch.rand_like(sides) - 1) * (1 - sides)
    sides[:, 0] *= 1 - 2 * (torch.rand(len(images), device=images.device) < 0.5).float()
    theta = torch.cat([torch.diag_embed(sides), centre[:, :, None]], dim=2)
    shape = [*images.shape[:2], *(square or each for each in images.shape[2:])]
    grid = functional.affine_grid(theta, shape, align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _colour_jitter(images: Tensor) -> Tensor:
    """Brightness, contrast, saturation and hue, in an order drawn for each image."""
    order = torch.rand(4, len(images), 1, 1, 1, device=images.device).argsort(0)
    brightness, contrast, saturation = (_uniform(images, 0.2, 1.8) for _ in range(3))
    hue = _uniform(images, -0.2, 0.2)
    for turn in order:
        # The first three all blend with something: black, the mean grey, or the grey image.
        greys = grey(images)
        other = (turn == 1) * greys.mean((2, 3), keepdim=True) + (turn == 2) * greys
        factor = (turn == 0) * brightness + (turn == 1) * contrast + (turn == 2) * saturation
        blended = torch.lerp(other, images, factor).clamp(0, 1)
        images = torch.where(turn == 3, shift_hue(images, hue), blended)
    return images


def grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    scale = chroma.clamp(min=1e-8)
    sector = torch.where(value == green, 2 + (blue - red) / scale, 4 + (red - green) / scale)
    sector = torch.where(value == red, (green - blue) / scale, sector) + 6 * turns
    phase = (sector + torch.arange(5, 0, -2, device=images.device)[:, None, None]) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A 3x3 Gaussian with reflected borders."""
    side = torch.exp(-0.5 / sigma**2)
    padded = functional.pad(images, (1, 1, 1, 1), mode="reflect")
    rows = padded[:, :, 1:-1] + side * (padded[:, :, :-2] + padded[:, :, 2:])
    return (rows[..., 1:-1] + side * (rows[..., :-2] + rows[..., 2:])) / (1 + 2 * side) ** 2
