"""Whether answers fit the labels better in another order of the classes, beyond luck."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtr

BY_LUCK = 0.01


def likelier_order(labels: np.ndarray, found: np.ndarray, count: int) -> np.ndarray | None:
    """The class that each output means, if that beats the present order beyond luck.

    Some order always fits a sample better, so one half chooses it and the other judges it.
    """
    half = np.random.default_rng(0).permutation(len(labels)) % 2 == 0
    trial = _best_order(labels[half], found[half], count)
    if not beats((trial[found] == labels)[~half], (found == labels)[~half]):
        return None
    order = _best_order(labels, found, count)
    return order if (order[found] == labels).mean() > 0.5 else None


def beats(one: np.ndarray, other: np.ndarray) -> bool:
    """By the sign test, on the images that only one of them gets right."""
    won, lost = int((one & ~other).sum()), int((other & ~one).sum())
    return bool(bdtr(lost, won + lost, 0.5) <= BY_LUCK)


def _best_order(labels: np.ndarray, found: np.ndarray, count: int) -> np.ndarray:
    seen = np.union1d(found, labels)
    # In a tie, an output stays as it is.
    counts = np.eye(len(seen)) / 2
    np.add.at(counts, (seen.searchsorted(found), seen.searchsorted(labels)), 1)
    order = np.arange(count)
    order[seen] = seen[linear_sum_assignment(counts, maximize=True)[1]]
    return order
