"""Small pictures of a run's images, for its report."""

import base64
import io

import numpy as np
import torch
from PIL import Image

from prunery.data.split import Split, unit_scale

_SIDE, _QUALITY = 96, 80


def as_bytes(split: Split, positions: list[int]) -> np.ndarray:
    """With their channels last."""
    pixels = unit_scale(split.images(torch.tensor(positions))).numpy()
    return (pixels.clip(0, 1) * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)


def thumbnails(split: Split, positions: list[int]) -> list[str]:
    """JPEG files, in base64."""
    return [*map(_jpeg, as_bytes(split, positions))] if positions else []


def _jpeg(pixels: np.ndarray) -> str:
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
    picture.thumbnail((_SIDE, _SIDE))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=_QUALITY, subsampling=0, optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()
