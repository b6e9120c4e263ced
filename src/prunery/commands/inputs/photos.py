"""Reading the photos of `fit`, and drawing their split."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from prunery.data.augment import Normalise
from prunery.data.dataset import Data, open_parts, prepare
from prunery.data.history import NEW, TEST, VAL, History
from prunery.data.near_duplicates import are_near, draw_sides
from prunery.data.opening import open_source
from prunery.data.photo_store import PhotoStore
from prunery.data.selection import Source, image_hash
from prunery.data.split import Split, at_side
from prunery.importers.models.surgery import logits_and_features
from prunery.runs.settings.fit import FitSettings
from prunery.terminal import say
from prunery_runtime.errors import PruneryError
from prunery_runtime.images.preprocess import PIXELS

FEATURE_SIDE, _AT_ONCE = 96, 64
# A held-out side takes a tenth of the photos, and up to a fifth to reach the first number. It
# never takes more than the second.
_HELD_OUT = {TEST: (500, 2500), VAL: (400, 1000)}
_FEWEST_HELD_OUT = 5


def read_photos(
    settings: FitSettings, store: PhotoStore, net: nn.Module, known: History, learnt: list[str]
) -> Data:
    """`net` tells near-duplicates. `known` and `learnt` are an earlier run's split and classes.
    The data's history has this split too."""
    parts = {"train": settings.dataset} | ({"val": settings.val} if settings.val else {})
    source = open_parts(parts, 3, (store.side, store.side), None, learnt, store)
    if source.unlabelled:
        raise PruneryError(
            f"The photos in {settings.dataset} have no labels. Put each class's in a folder of its "
            "own, such as photos/cat and photos/dog."
        )
    shares = _shares(source)
    if shares and len(source.train) and not source.by_position:
        is_drawn = (known.sides(source.train) <= TEST).all()
        pool = Split.of(source.train)
        known = known if is_drawn else draw_sides(pool, features(net, pool), shares, known)
    place = {name: number for number, name in enumerate(learnt)}
    classes = tuple(sorted(source.classes, key=lambda name: place.get(name, len(place))))
    data = prepare(
        source, classes=classes, preprocess=PIXELS["imagenet"], memory_limit=0, history=known
    )
    if min(len(data.val), len(data.test)) < _FEWEST_HELD_OUT:
        raise PruneryError(
            f"There are too few photos to judge a model by: {len(data.train):,} to train on, "
            f"{len(data.val):,} to choose by and {len(data.test):,} to test on. Give at least 15 "
            "of each class."
        )
    history = known.after((data.train, data.val, data.test))
    return replace(data, val=data.val.select(data.val.spread(_HELD_OUT[VAL][1])), history=history)


def read_unlabelled(folder: str, store: PhotoStore, net: nn.Module, data: Data) -> Split:
    """Without those that are near-duplicates of held-out photos."""
    size = (store.side, store.side)
    photos = Split.of(open_source(folder, 3, size, needs_labels=False, store=store).train)
    held_out = torch.cat([features(net, data.val), features(net, data.test)])
    near = are_near(features(net, photos), held_out, held_out.mean(0))
    if near.any():
        say(f"{int(near.sum()):,} unlabelled photos are too like held-out ones, and are left out.")
    return photos.select(~near)


def digest_of(photos: Split) -> str:
    hashes = photos.hashes or ()
    return image_hash(" ".join(hashes[row] for row in photos.rows.tolist()).encode())


def with_unlabelled(history: History, photos: Split) -> History:
    """They may be trained on, so they cannot be held out once they have been given labels."""
    return history.after([photos.select(torch.from_numpy(history.sides(photos) == NEW))])


@torch.no_grad()
def features(net: nn.Module, photos: Split) -> Tensor:
    normalise = Normalise(PIXELS["imagenet"], torch.channels_last)
    device = next(net.eval().parameters()).device
    batches = at_side(photos, FEATURE_SIDE).batches(torch.arange(len(photos)).split(_AT_ONCE))
    found = (logits_and_features(net, normalise(images).to(device))[1] for images, _ in batches)
    return torch.cat([each.cpu().half() for each in found])


def _shares(source: Source) -> dict[int, float]:
    """Of the training photos, for the sides that the dataset lacks."""
    count = max(1, len(source.train))
    lacking = [] if source.val else [VAL] if source.test else [TEST, VAL]
    return {
        side: min(max(0.1, min(0.2, _HELD_OUT[side][0] / count)), _HELD_OUT[side][1] / count)
        for side in lacking
    }
