"""Running an expansion and its depthwise layer a band of channels at a time.

The expanded planes are the largest in such a net. Each band's are used up while they are in the
cache, and the next band takes their memory. Unlike bands of rows, these repeat no work.
"""

from dataclasses import replace

import numpy as np

from prunery_runtime.engine.lowering.steps import Lowered, Step

_MOST_BANDS, _LEAST_CHANNELS = 16, 8


def in_bands(lowered: Lowered, band_bytes: int) -> Lowered:
    """Every plane gets the same values as before."""
    steps: list[Step] = []
    band_of = np.zeros(lowered.plane_count, int)
    for step in lowered.steps:
        chain = [step]
        if step.kernel == "depthwise":
            while steps[-1].kernel == "strided":
                chain.insert(0, steps.pop())
            # Dot products would pack their inputs again for each band.
            if steps[-1].kernel in ("sparse", "dense"):
                chain.insert(0, steps.pop())
        size = len(chain[0].out) * chain[0].geometry.stride
        bands = min(-(-size // band_bytes), _MOST_BANDS, len(step.out) // _LEAST_CHANNELS)
        steps += _interleaved(chain, bands, band_of) if min(len(chain), bands) > 1 else chain
    return replace(lowered, steps=steps)


def _interleaved(chain: list[Step], bands: int, band_of: np.ndarray) -> list[Step]:
    """Each plane is made in the first band that reads it, or else in the last.

    `band_of` is room to work in, by plane: making it for each layer would take quadratic time.
    """
    for step in chain:
        band_of[step.out] = bands - 1
    last = chain[-1].out
    whole_tiles = np.arange(len(last)) // _LEAST_CHANNELS
    band_of[last] = whole_tiles * bands // (whole_tiles[-1] + 1)
    for step in reversed(chain):
        for band in reversed(range(bands)):
            read = step.select(np.flatnonzero(band_of[step.out] == band)).reads()
            band_of[read] = np.minimum(band_of[read], band)
    steps = []
    for band in range(bands):
        pieces = (step.select(np.flatnonzero(band_of[step.out] == band)) for step in chain)
        steps += [piece for piece in pieces if len(piece.out)]
    return steps
