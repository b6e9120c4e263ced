"""Drawing a split that keeps near-duplicates, such as the shots of one burst, on one side."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prunery.data.history import NEW, TEST, TRAIN, VAL, History
from prunery.data.split import CHUNK, Split

# The cosine of two photos' centred features. Nine in ten crops of 0.9 of a photo are above 0.8.
_ALIKE, _COPY, _NEIGHBOURS = 0.75, 0.8, 5
# From a fixed camera all photos are alike, and a class must not become one group.
_LARGEST_SHARE_OF_A_CLASS, _LARGEST_AT_LEAST = 0.1, 3
# A smaller class is all for training.
_FEWEST_TO_DIVIDE = 4


def draw_sides(
    pool: Split, features: Tensor, shares: Mapping[int, float], known: History
) -> History:
    """`known`, with a side for every photo of `pool`. Each class gives each held-out side its
    share. A known photo keeps its side, and takes its new near-duplicates there."""
    sides, hashes = known.sides(pool, by_name=True), np.array(pool.hashes)[pool.rows.numpy()]
    centre = features.mean(0)
    for label in pool.labels.unique():
        members = np.flatnonzero((pool.labels == label).numpy())
        members = members[np.argsort(hashes[members], kind="stable")]
        alike = functional.normalize((features[members] - centre).float())
        groups = _groups(alike, hashes[members], sides[members])
        sides[members] = _assign(groups, sides[members], shares)
    parts = [pool.select(torch.from_numpy(np.flatnonzero(sides == side))) for side in range(NEW)]
    return known.after(parts)


def _groups(features: Tensor, hashes: np.ndarray, sides: np.ndarray) -> list[list[int]]:
    """Exact copies join first, and then the closest pairs."""
    groups = [[number] for number in range(len(hashes))]
    # A group's is at its first member.
    group_sides = sides.copy()
    largest = max(_LARGEST_AT_LEAST, _LARGEST_SHARE_OF_A_CLASS * len(hashes))
    copies = [(n, n + 1) for n in np.flatnonzero(hashes[1:] == hashes[:-1]).tolist()]
    for number, (one, other) in enumerate(copies + _close_pairs(features)):
        both = {group_sides[groups[one][0]], group_sides[groups[other][0]]}
        fits = number < len(copies) or len(groups[one]) + len(groups[other]) <= largest
        if groups[one] is not groups[other] and fits and len(both - {NEW}) < 2:
            smaller, larger = sorted((groups[one], groups[other]), key=len)
            larger += smaller
            group_sides[larger[0]] = min(both)
            for member in smaller:
                groups[member] = larger
    return list({group[0]: group for group in groups}.values())


def _close_pairs(features: Tensor) -> list[tuple[int, int]]:
    found = []
    for start in range(0, len(features), CHUNK):
        cosines = features[start : start + CHUNK] @ features.T
        closest, others = cosines.topk(min(1 + _NEIGHBOURS, len(features)))
        for row, rank in (closest > _ALIKE).nonzero().tolist():
            found.append((-float(closest[row, rank]), start + row, int(others[row, rank])))
    return [(one, other) for _, one, other in sorted(found)]


def _assign(groups: list[list[int]], sides: np.ndarray, shares: Mapping[int, float]) -> np.ndarray:
    for group in groups:
        sides[group] = np.where(sides[group] == NEW, sides[group].min(), sides[group])
    for side, share in shares.items() if len(sides) >= _FEWEST_TO_DIVIDE else ():
        short = max(1, round(share * len(sides))) - int((sides == side).sum())
        # Half of a class is left to train on.
        spare = len(sides) // 2 - int(np.isin(sides, (VAL, TEST)).sum())
        for group in groups:
            if sides[group[0]] == NEW and len(group) <= min(2 * short, spare):
                sides[group], short, spare = side, short - len(group), spare - len(group)
    return np.where(sides == NEW, TRAIN, sides)


def are_near(features: Tensor, others: Tensor, centre: Tensor) -> Tensor:
    """Which photos have a near-duplicate among the `others`."""
    theirs = functional.normalize((others - centre).float())
    ours = (functional.normalize((each - centre).float()) for each in features.split(CHUNK))
    return torch.cat([(each @ theirs.T).amax(1) > _COPY for each in ours])
