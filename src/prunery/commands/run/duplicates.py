"""Images that a dataset has more than once."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from prunery.data.dataset import Data, find_copies
from prunery.data.split import unit_scale
from prunery.runs.report.accuracy import percent_right
from prunery.runs.result import Copies

_SKETCH_SIDE, _ROWS_AT_ONCE = 12, 512
# Root mean square, of 255. Resizing and saving again moves a sketch by 2, and a next shot by 8.
_SAME = 4.0
# From a fixed camera all photos are close, so a copy must be far closer than so many others.
_NEIGHBOURS, _FAR_CLOSER = 8, 0.25


def sketches(images: Tensor) -> Tensor:
    return 255 * functional.adaptive_avg_pool2d(unit_scale(images), _SKETCH_SIDE).flatten(1)


def duplicate_groups(
    hashes: Sequence[Hashable], sketched: Tensor, their_sketches: Tensor
) -> list[list[int]]:
    """Positions in `hashes`. Those that are `sketched` are also compared by their looks."""
    first: dict[Hashable, int] = {}
    pairs = [(first.setdefault(each, n), n) for n, each in enumerate(hashes)]
    pairs += [(int(sketched[a]), int(sketched[b])) for a, b in _lookalikes(their_sketches)]
    links = coo_array((np.ones(len(pairs)), np.transpose(pairs)), (len(hashes), len(hashes)))
    _, group_of = connected_components(links, directed=False)
    groups: dict[int, list[int]] = {}
    for position in np.flatnonzero(np.bincount(group_of)[group_of] > 1).tolist():
        groups.setdefault(group_of[position], []).append(position)
    return list(groups.values())


def _lookalikes(found: Tensor) -> Iterator[tuple[int, int]]:
    # Centred, so that float32 resolves small distances.
    found = (found - found.mean(0)) / found.shape[1] ** 0.5
    for start in range(0, len(found), _ROWS_AT_ONCE):
        distances = torch.cdist(found[start : start + _ROWS_AT_ONCE], found)
        nearest, others = distances.topk(min(1 + _NEIGHBOURS, len(found)), largest=False)
        close = nearest < (_FAR_CLOSER * nearest[:, -1:]).clamp(max=_SAME)
        for row, other in zip(close.nonzero()[:, 0].tolist(), others[close].tolist(), strict=True):
            if start + row != other:
                yield start + row, other


def copies_across_splits(data: Data, found: np.ndarray) -> Copies:
    """`found` has the class that each test image got."""
    copies = find_copies(data)
    seen, labels = copies["test_in_train"], data.test.labels.numpy()
    return {
        "test_in_train": int(seen.sum()),
        "val_in_train": int(copies["val_in_train"].sum()),
        "test_in_val": int(copies["test_in_val"].sum()),
        "val_images": len(data.val),
        "example": data.test.name(int(seen.argmax())) if seen.any() else None,
        "accuracy_on_the_rest": None if seen.all() else percent_right(labels[~seen], found[~seen]),
    }
