"""From a picture in any of its forms to an upright RGB one."""

import io
import struct
import warnings
from collections.abc import Iterable
from os import PathLike
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import user_path

MAX_PIXELS = 120_000_000
SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split()
)
# Pillow knows a format by its content. It has these run as programs, and IPTC may hold any other.
_PROGRAMS = ("EPS", "WMF", "IPTC")
_LONGEST_NAME = 300
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_Bytes = bytes | bytearray | memoryview
ImageLike = str | PathLike[str] | Image.Image | np.ndarray | _Bytes | IO[bytes]


def pictures(given: Any, channels: int = 3) -> Iterable[ImageLike]:
    """One picture, a batch as an array, or any iterable, for a model of `channels`."""
    if isinstance(given, str | PathLike | Image.Image | _Bytes) or hasattr(given, "read"):
        return [given]
    shape: tuple[int, ...] = getattr(given, "shape", ())
    # Three axes are one picture if the first or the last counts channels, else many grey ones.
    if len(shape) == 2 or (len(shape) == 3 and (shape[2] in (1, 3, 4) or shape[0] == channels)):
        return [given]
    return given if isinstance(given, Iterable) else [given]


def decode(image: ImageLike) -> Image.Image:
    """`info["white"]` is the value taken for white, where only the pixels could tell it."""
    is_path = isinstance(image, str | PathLike)
    name = str(image) if is_path else f"The {type(image).__name__} given"
    name = name if len(name) <= _LONGEST_NAME else f"{name[:60]}..."
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels, the limit for an image."
    source: Any = io.BytesIO(image) if isinstance(image, _Bytes) else image
    try:
        if isinstance(image, Image.Image):
            return _upright_rgb(image)
        if hasattr(image, "__array__"):
            return _upright_rgb(_from_array(np.asarray(image)))
        if not is_path and (not hasattr(source, "read") or isinstance(source, io.TextIOBase)):
            raise PruneryError(
                f"{name} is no picture. Give a path, a PIL image, an array, bytes or a binary file."
            )
        with Image.open(user_path(source) if is_path else source) as opened:
            if opened.format in _PROGRAMS:
                raise PruneryError(
                    f"{name} is {opened.format}, which may hold code. Save it as PNG or JPEG."
                )
            if opened.width * opened.height > MAX_PIXELS:
                raise PruneryError(too_large)
            return _upright_rgb(opened)
    except PruneryError:
        raise
    except FileNotFoundError:
        raise PruneryError(f"There is no image at {name}.") from None
    except Image.DecompressionBombError:
        raise PruneryError(too_large) from None
    except Image.UnidentifiedImageError:
        raise PruneryError(f"{name} is empty, or is not an image that Pillow reads.") from None
    except (OSError, SyntaxError, ValueError, TypeError, RuntimeError, struct.error) as error:
        cause = getattr(error, "strerror", None) or str(error)[:_LONGEST_NAME]
        raise PruneryError(f"{name} cannot be read as an image: {cause}.") from None


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and len(pixels) in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] not in ((), (1,), (3,), (4,)) or pixels.ndim < 2 or not pixels.size:
        raise ValueError(f"its shape is {pixels.shape}, and a picture is HW, HWC or CHW")
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"it holds {pixels.dtype}, not numbers")
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return Image.fromarray(_eight_bit(pixels, _white(pixels)))


def _white(pixels: np.ndarray) -> int:
    """Unsigned types of 8 and 16 bits say what white is. In any other, the values must."""
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return 256**pixels.itemsize - 1
    low, high = float(pixels.min()), float(pixels.max())
    if low >= -1e-3 and high <= 1.001 and pixels.dtype.kind in "bf":
        return 1
    # Fractions that reach a little past 1 are normalised values, not a nearly black picture.
    if low >= 0 and high <= 65535 and (16 < high <= 255 or not (pixels % 1).any()):
        return 255 if high <= 255 else 65535
    raise ValueError(
        f"its values run from {low:.4g} to {high:.4g}, on no known scale. "
        "Scale them to 8 or 16 bits, or to floats from 0 to 1"
    )


def _eight_bit(pixels: np.ndarray, white: int) -> np.ndarray:
    if white == 1:
        pixels = (pixels * 255.0).round()
    return (pixels // 256 if white == 65535 else pixels).astype(np.uint8)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    turn, guess = _turn(image), {}
    if image.mode[0] in "IF":
        # Pillow would clip deep grey at 255 instead of scaling it.
        pixels = np.asarray(image)
        sixteen = image.mode[0] == "I" and image.format in ("PNG", "PPM")
        white = 65535 if sixteen else _white(pixels)
        if not sixteen and pixels.itemsize > 2 and pixels.any():
            guess = {"white": white}
        image = Image.fromarray(_eight_bit(pixels, white))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    # With its tags gone, decoding it again turns it no further.
    image.info = dict(guess.items())
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Not `exif_transpose`, which writes every tag again and fails on one of the wrong type."""
    try:
        return _TO_UPRIGHT.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None


# MAX_PIXELS is the limit that applies; Pillow's own warning starts a little below it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)
