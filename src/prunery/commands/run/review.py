"""Finding the photos that deserve a look, within a few seconds, and writing review.json."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.commands.run.doubtful_labels import doubtful_labels
from prunery.commands.run.duplicates import duplicate_groups, sketches
from prunery.commands.run.thumbnails import thumbnails
from prunery.data.dataset import Data
from prunery.data.history import PARTS, TEST, TRAIN
from prunery.data.split import Split
from prunery.importers.models.surgery import evaluating, logits_and_features
from prunery.runs.folder import write_versioned
from prunery.runs.review import Confusion, Duplicate, Mistake, Photo, Review, ReviewCounts, Suspect
from prunery.train.loop import Trainer

_LEAST_SECONDS, _SHARE_OF_TRAINING = 5.0, 0.01
# For each split: the most images that are read, and the share of the time by which that ends.
_READING = ((5000, 0.8), (1000, 0.87), (2500, 1.0))
_AT_ONCE, _MOST_FEATURES = 32, 1024
# How many have a picture: mistakes or suspects, groups of duplicates, and photos in such a group.
_SHOWN, _GROUPS_SHOWN, _SHOWN_OF_A_GROUP = 24, 12, 2


class Judge(NamedTuple):
    """The net whose features judge the labels, and the run's images as it takes them."""

    net: nn.Module
    data: Data
    saw_labels: bool


class _Read(NamedTuple):
    positions: Tensor
    sketches: Tensor
    features: Tensor


def seconds_to_review(train_seconds: float) -> float:
    return max(_LEAST_SECONDS, _SHARE_OF_TRAINING * train_seconds)


@torch.no_grad()
def write_review(
    trainer: Trainer, judge: Judge, found: np.ndarray, chances: np.ndarray
) -> ReviewCounts | None:
    """`found` has the class that each test image got, and `chances` its probability."""
    data = judge.data
    if data.unlabelled:
        return None
    with torch.random.fork_rng(devices=[]), evaluating(judge.net):
        read = _read_splits(trainer, judge)
        checked = read[TRAIN].positions
        doubts = doubtful_labels(read[TRAIN].features, data.train.labels[checked])
        review: Review = {
            "mistakes": _mistakes(data, found, chances),
            "confusions": confusions(data.classes, data.test.labels.tolist(), found.tolist()),
            "suspects": _suspects(data, [(int(checked[n]), other) for n, other in doubts or ()]),
            "duplicates": _duplicates(data, read),
        }
    write_versioned(trainer.folder.review, dict(review))
    return {
        "mistakes": len(review["mistakes"]),
        "suspects": None if doubts is None else len(doubts),
        "duplicates": len(review["duplicates"]),
        "under_two_labels": sum(each["labels"] > 1 for each in review["duplicates"]),
        "labels_checked": len(checked),
        "images_compared": sum(len(each.positions) for each in read),
        "images": sum(map(len, _splits(data))),
        "judge_saw_labels": judge.saw_labels,
    }


def _splits(data: Data) -> tuple[Split, Split, Split]:
    return data.train, data.val, data.test


def _read_splits(trainer: Trainer, judge: Judge) -> list[_Read]:
    feed, device = trainer.feed, trainer.hardware.device
    judge.net.to(device, memory_format=feed.normalise.layout)  # type: ignore[call-overload]

    def features(images: Tensor) -> Tensor:
        logits, found = logits_and_features(judge.net, feed.normalise(images.to(device)))
        # The last layer to run need not read one row for each image.
        found = (found if len(found) == len(images) else logits).reshape(len(images), -1)
        width = min(found.shape[1], _MOST_FEATURES)
        return functional.adaptive_avg_pool1d(found.float().cpu(), width).nan_to_num()

    seconds = seconds_to_review(sum(epoch["seconds"] for epoch in trainer.history))
    began, at_once = time.monotonic(), min(_AT_ONCE, feed.rank_batch)
    return [
        _read(split, most, at_once, began + share * seconds, features if side == TRAIN else None)
        for side, (split, (most, share)) in enumerate(
            zip(_splits(judge.data), _READING, strict=True)
        )
    ]


def _read(
    split: Split,
    most: int,
    at_once: int,
    deadline: float,
    features: Callable[[Tensor], Tensor] | None,
) -> _Read:
    """In a random order, since a folder's images come class by class."""
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:most]
    batches = []
    for positions in order.split(at_once):
        images = split.images(positions)
        found = features(images) if features else torch.empty(0)
        batches.append((positions, sketches(images), found))
        if time.monotonic() > deadline:
            break
    return _Read(*map(torch.cat, zip(*batches, strict=True)))


def _photos(data: Data, side: int, positions: list[int], shown: int) -> list[Photo]:
    split = _splits(data)[side]
    photos: list[Photo] = [
        {"image": split.name(n), "split": PARTS[side], "label": data.classes[int(split.labels[n])]}
        for n in positions
    ]
    for photo, jpeg in zip(photos, thumbnails(split, positions[:shown]), strict=False):
        photo["jpeg"] = jpeg
    return photos


def _mistakes(data: Data, found: np.ndarray, chances: np.ndarray) -> list[Mistake]:
    order = np.argsort(-chances, kind="stable")
    wrong = order[(found != data.test.labels.numpy())[order]].tolist()
    return [
        {**photo, "answer": data.classes[found[n]], "probability": round(float(chances[n]), 4)}
        for n, photo in zip(wrong, _photos(data, TEST, wrong, _SHOWN), strict=True)
    ]


def confusions(
    classes: Sequence[str], labels: Iterable[int], found: Iterable[int]
) -> list[Confusion]:
    counts = Counter(pair for pair in zip(labels, found, strict=True) if pair[0] != pair[1])
    pairs: list[Confusion] = [
        {"classes": [classes[one], classes[other]], "mistakes": [count, counts[other, one]]}
        for (one, other), count in sorted(counts.items())
        if (count, other) > (counts[other, one], one)
    ]
    return sorted(pairs, key=lambda pair: -sum(pair["mistakes"]))


def _suspects(data: Data, doubts: list[tuple[int, int]]) -> list[Suspect]:
    photos = _photos(data, TRAIN, [position for position, _ in doubts], _SHOWN)
    return [
        {**photo, "looks_like": data.classes[other]}
        for photo, (_, other) in zip(photos, doubts, strict=True)
    ]


def _duplicates(data: Data, read: list[_Read]) -> list[Duplicate]:
    splits = _splits(data)
    places = [(side, n) for side, split in enumerate(splits) for n in range(len(split))]
    labels = torch.cat([split.labels for split in splits]).tolist()
    hashes = [
        split.hashes[row] if split.hashes else (side, row)
        for side, split in enumerate(splits)
        for row in split.rows.tolist()
    ]
    sketched = [each.positions + sum(map(len, splits[:side])) for side, each in enumerate(read)]
    groups = duplicate_groups(hashes, torch.cat(sketched), torch.cat([e.sketches for e in read]))
    # Those under two labels first, and then those on two sides of the split.
    groups.sort(key=lambda g: (-len({labels[n] for n in g}), -len({places[n][0] for n in g})))
    found: list[Duplicate] = []
    for number, group in enumerate(groups):
        # So that the pictures show how its copies differ.
        first = group[0]
        group.sort(key=lambda n: (n != first, labels[n] == labels[first], -places[n][0]))
        shown = _SHOWN_OF_A_GROUP * (number < _GROUPS_SHOWN)
        photos = [
            _photos(data, places[n][0], [places[n][1]], rank < shown)[0]
            for rank, n in enumerate(group)
        ]
        identical, count = len({hashes[n] for n in group}) == 1, len({labels[n] for n in group})
        found.append({"photos": photos, "identical": identical, "labels": count})
    return found
