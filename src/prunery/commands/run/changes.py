"""The test images whose prediction pruning changed."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from prunery.data.dataset import Data
from prunery.data.split import unit_scale

_PICTURES = {"lost": 48, "gained": 12, "still wrong": 12}
_THUMBNAIL = 96


def changed_images(data: Data, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    """Every change, and a picture for an even sample of each kind."""
    labels = data.test.labels.numpy()
    kinds = np.select([before == labels, after == labels], ["lost", "gained"], "still wrong")
    changes = []
    for kind, most in _PICTURES.items():
        positions = np.flatnonzero((before != after) & (kinds == kind))
        shown = set(positions[:: max(1, -(-len(positions) // most))].tolist())
        for position in positions.tolist():
            names = (data.classes[each[position]] for each in (labels, before, after))
            change = dict(zip(("label", "before", "after"), names, strict=True))
            change |= {"kind": kind, "image": data.test.name(position)}
            changes.append(
                change | ({"png": _thumbnail(data, position)} if position in shown else {})
            )
    return {"changes": changes}


def _thumbnail(data: Data, position: int) -> str:
    image = unit_scale(data.test.images(torch.tensor([position])))[0].clamp(0, 1)
    pixels = (image * 255).round().byte().permute(1, 2, 0).numpy()
    picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
