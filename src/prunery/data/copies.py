"""Held-out images that are not held out: exact copies of ones in another split."""

import hashlib
from pathlib import Path

import numpy as np

from prunery.data.dataset import Data
from prunery.data.split import Split


def find_copies(data: Data) -> dict[str, np.ndarray]:
    """For each pair of splits, which images of the first are in the second."""
    splits = (data.train, data.val, data.test)
    # Images that are not in memory may be slow to decode, or be augmented as they are read.
    originals = all(callable(split.source) and split.originals for split in splits)
    train, val, test = (_marks(split, data, originals) for split in splits)
    return {
        "test_in_train": np.isin(test, train),
        "val_in_train": np.isin(val, train),
        "test_in_val": np.isin(test, val),
    }


def _marks(split: Split, data: Data, originals: bool) -> np.ndarray:
    if originals:
        images = (split.original(n) for n in range(len(split)))
        contents = (
            Path(each).read_bytes() if isinstance(each, str) else np.asarray(each).tobytes()
            for each in images
        )
    else:
        contents = (each.tobytes() for chunk in split.chunks(data.shape) for each in chunk.numpy())
    return np.frombuffer(b"".join(hashlib.sha256(each).digest()[:8] for each in contents), np.int64)
