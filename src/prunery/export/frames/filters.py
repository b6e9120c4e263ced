"""Pillow's resampling filters."""

from collections.abc import Callable, Sequence

import numpy as np

# How many pixels each filter covers when it does not shrink.
SPANS = {"nearest": 1, "box": 1, "bilinear": 2, "hamming": 2, "bicubic": 4, "lanczos": 6}
SPANS |= {"mks2013": 5, "mks2021": 9}
_SAMPLES_A_PIXEL, _ONE = 32, 1 << 14


def _cubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))


def _sharpened_spline(x: np.ndarray, taps: Sequence[int]) -> np.ndarray:
    away = np.abs(x[:, None] + np.arange(len(taps)) - len(taps) // 2)
    spline = np.where(away < 0.5, 0.75 - away**2, np.minimum(away - 1.5, 0) ** 2 / 2)
    return spline @ taps / sum(taps)


_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hamming": lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x)),
    "bicubic": _cubic,
    "lanczos": lambda x: np.sinc(x) * np.sinc(x / 3),
    "mks2013": lambda x: _sharpened_spline(x, (-1, 6, -1)),
    "mks2021": lambda x: _sharpened_spline(x, (-1, 6, -35, 204, -35, 6, -1)),
}


def samples(resample: str) -> list[int]:
    """For frame.c to interpolate, from the centre to one past the end. None for straight lines."""
    if resample not in _CURVES:
        return []
    x = np.arange(SPANS[resample] * _SAMPLES_A_PIXEL // 2 + 1) / _SAMPLES_A_PIXEL
    return [*np.rint(_CURVES[resample](x) * _ONE).astype(int).tolist(), 0]
