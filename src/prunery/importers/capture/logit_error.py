"""How far two runtimes' answers are apart, and how far they may be."""

import numpy as np

# Float32 rounding stays far below this; past it, something computes a different function.
LARGEST_LOGIT_ERROR = 1e-3


def logit_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, relative to the largest expected logit."""
    return float(np.abs(actual - expected).max() / max(float(np.abs(expected).max()), 1e-12))
