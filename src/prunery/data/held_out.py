"""Drawing the splits that a dataset lacks, so that what is held out stays held out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prunery.data.history import NEW, PARTS, TEST, TRAIN, VAL, History
from prunery.data.selection import Selection, Source
from prunery_runtime.errors import PruneryError

# CIFAR's numbers of training and test images, in whatever form it comes.
_CIFAR = (50_000, 10_000)


class Splits(NamedTuple):
    train: Selection
    val: Selection
    test: Selection


def three_splits(
    source: Source,
    val_wanted: int = 0,
    history: History | None = None,
    *,
    val_from_test: bool = False,
    notes: list[str] | None = None,
) -> Splits:
    """A missing split is a tenth of the training images, or half of the validation ones.

    Up to a fifth are held out for validation, if that comes nearer to `val_wanted` images.
    Images keep the side that they have in `history`. `notes` is told what that changed.
    """
    train, val, test = source.train, source.val, source.test
    history, notes = history or History(), [] if notes is None else notes
    if 2 * np.isin(history.sides(train), (VAL, TEST)).sum() > len(train):
        # A held-out split, given as a dataset of its own.
        history = history.training_alone()
    by_position = source.by_position or (len(train), len(test or ())) == _CIFAR

    def draw(
        pool: Selection, side: int, one_in: int, least: int = 1
    ) -> tuple[Selection, Selection]:
        if by_position or pool.hashes is None:
            return pool.divide(max(least, len(pool) // one_in))
        draws = _draws(pool, side, history, to_train=pool is train)
        return _below(pool, draws, 1 / one_in, least, limit=1)

    if val_from_test:
        if test is None or len(test) < 2:
            raise PruneryError("--val-from-test needs a dataset with a test split of its own.")
        val, test = draw(test, VAL, 2)
    if test is None and val is not None and len(val) > 1:
        # A model that arrives trained has seen the training images, so they cannot test it.
        test, val = draw(val, TEST, 2)
    if test is None:
        test, train = draw(train, TEST, 10)
    if val is None:
        val, train = draw(train, VAL, 10, max(1, min(val_wanted, len(train) // 5)))
    # Copies within the dataset stay, since a run counts them and scores the rest as well.
    val = unseen(val, VAL, history, notes, but=[train])
    if not val and len(test) > 1:
        val, test = _halves(test, VAL, history, notes)
    test = unseen(test, TEST, history, notes, but=[train, val])
    if not test and len(val) > 1:
        test, val = _halves(val, TEST, history, notes)
    return Splits(train, val, test)


def unseen(
    split: Selection, side: int, history: History, notes: list[str], but: Sequence[Selection] = ()
) -> Selection:
    """Without the images that the model was trained on, or for a test, validated on."""
    seen = history.sides(split) < side
    if seen.any():
        seen &= History().after(but).sides(split) == NEW
    if seen.any():
        used = "trained" if side == VAL else "trained or validated"
        notes.append(
            f"Left out of the {PARTS[side]} split, as the model was {used} on them: "
            f"{seen.sum():,} of {len(split):,} images, such as {split.name(int(seen.argmax()))}."
        )
    return _where(split, ~seen)


def _halves(
    pool: Selection, side: int, history: History, notes: list[str]
) -> tuple[Selection, Selection]:
    other = PARTS[VAL + TEST - side]
    notes.append(f"No other images are left for the {PARTS[side]} split, so it is half of {other}.")
    if pool.hashes is None:
        return pool.divide(len(pool) // 2)
    draws = _draws(pool, side, history, to_train=False)
    return _below(pool, draws, 0, 1 if (draws < 0).any() else len(pool) // 2, limit=2)


def _draws(pool: Selection, side: int, history: History, *, to_train: bool) -> np.ndarray:
    """Each image's own number from 0 to 1; less if it must go to `side`, and more if it must not.

    Copies get the same one. If the rest of the pool is `to_train` on, each class keeps an image.
    """
    hashes, digits = pool.hashes or (), slice(0, 8) if side == TEST else slice(8, 16)
    draws = np.array([int(hashes[row][digits], 16) / 16**8 for row in pool.rows.tolist()])
    sides = history.sides(pool, by_name=to_train)
    draws += np.select([sides == side, sides == TRAIN, sides != NEW], [-1, 2, 1], 0)
    if to_train and len(pool):
        highest = np.zeros(int(pool.labels.max()) + 1)
        np.maximum.at(highest, np.asarray(pool.labels), draws)
        draws[np.isin(draws, highest)] += 2
    return draws


def _below(
    pool: Selection, draws: np.ndarray, share: float, least: int, limit: float
) -> tuple[Selection, Selection]:
    """Those with draws below `share`, or the `least` lowest below `limit`; and the rest."""
    highest = np.sort(draws[draws < limit])[:least].max(initial=-1)
    held = (draws < share) | (draws <= highest)
    return _where(pool, held), _where(pool, ~held)


def _where(split: Selection, chosen: np.ndarray) -> Selection:
    return split.select(np.flatnonzero(chosen))
