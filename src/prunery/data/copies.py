"""Held-out images that are not held out: exact copies of ones in another split."""

import numpy as np

from prunery.data.dataset import Data
from prunery.data.marks import mark
from prunery.data.split import Split


def find_copies(data: Data) -> dict[str, np.ndarray]:
    """For each pair of splits, which images of the first are in the second."""
    splits = (data.train, data.val, data.test)
    # Images that are not in memory may be slow to decode, or be augmented as they are read.
    marked = all(callable(split.source) and split.marks for split in splits)
    train, val, test = (_marks(split, data, marked) for split in splits)
    return {
        "test_in_train": np.isin(test, train),
        "val_in_train": np.isin(val, train),
        "test_in_val": np.isin(test, val),
    }


def _marks(split: Split, data: Data, marked: bool) -> list[str]:
    if marked and split.marks:
        return [split.marks[row] for row in split.rows.tolist()]
    return [mark(each) for chunk in split.chunks(data.shape) for each in chunk.numpy()]
