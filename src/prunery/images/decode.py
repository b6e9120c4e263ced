"""From an image file to an upright RGB picture."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

import numpy as np
from PIL import Image, ImageOps

from prunery.errors import PruneryError

MAX_PIXELS = 120_000_000
SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split()
)

ImageLike = str | PathLike[str] | Image.Image


def decode(image: ImageLike) -> Image.Image:
    if isinstance(image, Image.Image):
        return _upright_rgb(image)
    with _opened(image) as opened:
        return _upright_rgb(opened)


@contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[Image.Image]:
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels, the limit for an image."
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise PruneryError(too_large)
            yield image
    except PruneryError:
        raise
    except FileNotFoundError:
        raise PruneryError(f"There is no image at {path}.") from None
    except Image.DecompressionBombError:
        raise PruneryError(too_large) from None
    except Image.UnidentifiedImageError:
        raise PruneryError(f"{path} is empty, or is not an image that Pillow reads.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise PruneryError(f"{path} cannot be read as an image: {error}.") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Pillow would clip 16-bit grey at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


# MAX_PIXELS is the limit that applies; Pillow's own warning starts a little below it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)
