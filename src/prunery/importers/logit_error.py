"""How far two forms of a model are apart in their answers, and how far they may be."""

import math

import numpy as np
from numpy.typing import ArrayLike

# Float32 rounding stays far below this; past it, something computes a different function.
TOLERANCE = 1e-3


def logit_error(found: ArrayLike, expected: ArrayLike, least_size: float = 1e-2) -> float:
    """The largest difference in a row, over that row's largest expected score.

    A row is an image's, and is left out unless all that is expected of it is finite. Scores under
    `least_size`, or under a tenth of the largest of all, may be the rounding that is left when
    large terms cancel, so their rows count as that large.
    """
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    if found.size != expected.size:
        return math.inf
    found, expected = (each.reshape(len(expected), -1) for each in (found, expected))
    finite = np.isfinite(expected).all(1)
    if not finite.any():
        return 0.0
    sizes = np.abs(expected[finite]).max(1)
    sizes = sizes.clip(min=max(sizes.max() / 10, least_size))
    error = float((np.abs(found[finite] - expected[finite]).max(1) / sizes).max())
    return math.inf if math.isnan(error) else error
