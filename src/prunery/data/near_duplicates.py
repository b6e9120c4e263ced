"""Drawing a split that keeps near-duplicates, such as the shots of one burst, on one side."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from prunery.data.history import NEW, TEST, TRAIN, VAL, History
from prunery.data.selection import CHUNK
from prunery.data.split import Split

# The cosine of two photos' centred features. Nine in ten crops of 0.9 of a photo are above 0.8.
_ALIKE, _COPY, _SAME_SCENE, _NEIGHBOURS = 0.75, 0.8, 0.9, 5
# The largest groups, as shares of their class. From a fixed camera all photos show one scene, and
# the typical photos of any class are alike.
_SHARE_OF_A_SCENE, _SHARE_IF_ALIKE, _LARGEST_AT_LEAST = 0.1, 0.01, 3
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
    copies = [(math.inf, n, n + 1) for n in np.flatnonzero(hashes[1:] == hashes[:-1]).tolist()]
    for cosine, one, other in copies + _close_pairs(features):
        both = {group_sides[groups[one][0]], group_sides[groups[other][0]]}
        share = _SHARE_OF_A_SCENE if cosine > _SAME_SCENE else _SHARE_IF_ALIKE
        largest = max(_LARGEST_AT_LEAST, share * len(hashes))
        fits = cosine == math.inf or len(groups[one]) + len(groups[other]) <= largest
        if groups[one] is not groups[other] and fits and len(both - {NEW}) < 2:
            smaller, larger = sorted((groups[one], groups[other]), key=len)
            larger += smaller
            group_sides[larger[0]] = min(both)
            for member in smaller:
                groups[member] = larger
    # In an order that ignores their size. Large groups are of typical photos, which are easy.
    draws = np.array([int(each[:8], 16) for each in hashes])
    distinct = {group[0]: group for group in groups}.values()
    return sorted(distinct, key=lambda group: draws[group].sum() % 16**8)


def _close_pairs(features: Tensor) -> list[tuple[float, int, int]]:
    found = []
    for start in range(0, len(features), CHUNK):
        cosines = features[start : start + CHUNK] @ features.T
        closest, others = cosines.topk(min(1 + _NEIGHBOURS, len(features)))
        for row, rank in (closest > _ALIKE).nonzero().tolist():
            found.append((float(closest[row, rank]), start + row, int(others[row, rank])))
    return sorted(found, reverse=True)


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
