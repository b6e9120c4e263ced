"""The one route from a picture to a model's input, recorded in the model file."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from prunery.errors import PruneryError
from prunery.images.decode import ImageLike, decode

ImageShape = tuple[int, int, int]


@dataclass(frozen=True)
class Preprocess:
    """Pixels are scaled to 0..1, then normalised. One number serves every channel."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(map(float, np.atleast_1d(self.mean))))
        object.__setattr__(self, "std", tuple(map(float, np.atleast_1d(self.std))))
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std, default=0) <= 0:
            raise PruneryError("The mean must be finite, and the standard deviation above 0.")

    def as_dict(self) -> dict[str, Any]:
        """What a file records: the keywords that rebuild it."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def fit(self, image: ImageLike, shape: ImageShape) -> np.ndarray:
        return fit(image, shape)

    def check_channels(self, channels: int) -> None:
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise PruneryError(
                f"The images have {channels} channel(s), but the normalisation has "
                f"{len(self.mean)} mean(s) and {len(self.std)} standard deviation(s)."
            )

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """From uint8 NCHW to float32 NCHW."""
        return self.standardise(pixels.astype(np.float32) / 255)

    def standardise(self, unit_scale: np.ndarray) -> np.ndarray:
        mean, std = (np.array(v, np.float32)[:, None, None] for v in (self.mean, self.std))
        return (unit_scale - mean) / std


def fit(image: ImageLike, shape: ImageShape) -> np.ndarray:
    """The largest centred crop of the right proportions, resized, as uint8 CHW."""
    channels, height, width = shape
    if channels not in (1, 3):
        raise PruneryError(f"Pictures have 1 or 3 channels, and the model takes {channels}.")
    picture = ImageOps.fit(decode(image), (width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(picture.convert("L") if channels == 1 else picture)
    return np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1))
