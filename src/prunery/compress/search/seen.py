"""Noticing that a model was trained on the images that are held out to judge it."""

import numpy as np
from scipy.stats import hypergeom
from torch import nn

from prunery.train.feed import Feed

_TEST_IMAGES = 1000
_BY_LUCK = 0.01
_ALL_BUT_PERFECT = 0.99


def val_was_seen(feed: Feed, model: nn.Module, found: np.ndarray) -> bool:
    """`found` holds the model's answers in validation. This warns, and chooses nothing."""
    data = feed.data
    if data.unlabelled or not data.val_from_train:
        return False
    right = found == data.val.labels.numpy()
    if data.test_from_train:
        # Nothing is surely unseen, so there is nothing to compare with.
        return bool(right.mean() >= _ALL_BUT_PERFECT)
    test = data.test.select(data.test.spread(_TEST_IMAGES))
    mistakes, others = int((~right).sum()), int((feed.predict(model, test) != test.labels).sum())
    # Fisher's exact test: would so few of all the mistakes fall among the validation images?
    chance = hypergeom.cdf(mistakes, len(right) + len(test), mistakes + others, len(right))
    return bool(chance < _BY_LUCK)
