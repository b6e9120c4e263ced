"""Which channels to store side by side. Two weights cost as much as one, if they share a word."""

import numpy as np

# Less is not worth an order that keeps a sum from overwriting its operand.
_LEAST_SAVING = 0.03


def paired_order(reads: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """`reads` has a row for each channel, and in it a mark for each weight that reads it."""
    marks = reads.astype(np.float32)
    shared = marks @ marks.T
    own = np.diag(shared).copy()
    # The weights that either has and the other lacks.
    lonely = own[:, None] + own - 2 * shared
    free, order = np.ones(len(own), bool), []
    for channel in np.argsort(-own, kind="stable"):
        if free[channel]:
            free[channel] = False
            order.append(channel)
            if free.any():
                order.append(partner := np.where(free, lonely[channel], np.inf).argmin())
                free[partner] = False

    def entries(channels: np.ndarray) -> float:
        return own.sum() - shared[channels[:-1:2], channels[1::2]].sum()

    found = np.array(order)
    return found if entries(found) < (1 - _LEAST_SAVING) * entries(usual) else usual
