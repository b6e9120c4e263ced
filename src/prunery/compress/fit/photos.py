"""A run's photos at any size of picture."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from prunery.compress.fit.clock import epoch_steps
from prunery.data.augment import Augmentation
from prunery.data.dataset import Data
from prunery.data.photo_store import PhotoStore
from prunery.data.split import Split, at_side
from prunery.runs.settings.fit import STORED_SIDE, FitSettings
from prunery.runs.settings.run import FINE_TUNING_BATCH
from prunery.train.feed import Feed
from prunery.train.hardware import Hardware
from prunery_runtime.images.decode import decode

# Crops come from a square this much larger than the model's, so that they stay sharp.
_ROOM_TO_CROP = 1.25


@dataclass
class Photos:
    """`data` is at the stored size. `pool` has its training photos, and any that a teacher has
    labelled."""

    data: Data
    pool: Split
    settings: FitSettings
    hardware: Hardware

    def at(self, side: int) -> Data:
        data = self.data
        train, val, test = (at_side(each, side) for each in (data.train, data.val, data.test))
        return replace(data, train=train, val=val, test=test, shape=(3, side, side))

    def feed(self, side: int, *, taught: bool = True) -> Feed:
        pool, settings = self.pool if taught else self.data.train, self.settings
        feed = Feed(
            self.at(side), self.hardware, FINE_TUNING_BATCH, settings.balanced, torch.channels_last
        )
        larger = min(STORED_SIDE, round(_ROOM_TO_CROP * side)) if settings.augment else side
        feed.train_on(at_side(pool, larger), epoch_steps(len(pool)))
        return feed

    def augmentation(self, side: int) -> Augmentation:
        return Augmentation(self.settings.augment, zooms=True, side=side)

    def epochs_for(self, passes: int) -> int:
        """An epoch of a large folder is only a part of it."""
        steps = len(self.pool) / FINE_TUNING_BATCH
        return round(passes * max(1, steps / epoch_steps(len(self.pool))))

    def to_test(self, *stores: PhotoStore) -> list[Data]:
        """At each store's side, with test photos scaled from their originals, as by `predict`."""
        test = self.data.test
        if not (originals := test.originals):
            return [self.at(store.side) for store in stores]

        def keep(row: int) -> None:
            picture = decode(originals(row))
            for store in stores:
                store.put(row, picture)

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(keep, test.rows.tolist()))
        return [replace(self.at(s.side), test=replace(test, source=s.read)) for s in stores]
