"""The order in which a run sees its images, and its validation."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from prunery.data.augment import Augmentation, Normalise, make_views
from prunery.data.dataset import Data
from prunery.data.split import Split
from prunery.train.hardware import Hardware, true_float32
from prunery_runtime.errors import PruneryError


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


class Feed:
    """Every step has the same shape: an epoch leaves out its last, partial batch."""

    def __init__(
        self,
        data: Data,
        hardware: Hardware,
        batch_size: int,
        balanced: bool,
        layout: torch.memory_format,
    ) -> None:
        self.data, self.hardware, self.balanced = data, hardware, balanced
        self.normalise = Normalise(data.preprocess, layout).to(hardware.device)
        self.rank_batch = min(batch_size, len(data.train)) // hardware.ranks
        if self.rank_batch == 0:
            raise PruneryError(f"A batch of {batch_size} cannot feed {hardware.ranks} ranks.")
        self.steps_per_epoch = len(data.train) // (self.rank_batch * hardware.ranks)

    @cached_property
    def train(self) -> Split:
        """Uploaded by the first epoch, so that a feed that only predicts takes no memory."""
        try:
            return self.data.train.to(self.hardware.device)
        except torch.OutOfMemoryError:
            return self.data.train

    def train_on(self, pool: Split, steps: int) -> None:
        """In epochs of so many steps, which may take a part of `pool`, or all of it many times."""
        repeats = math.ceil(steps * self.rank_batch * self.hardware.ranks / len(pool))
        self.train = pool.select(torch.arange(len(pool)).repeat(repeats))
        self.steps_per_epoch = steps

    def check_batch_norm(self, model: nn.Module) -> None:
        has_norm = any(isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d) for m in model.modules())
        if has_norm and self.rank_batch < 2:
            raise PruneryError("A model with BatchNorm needs --batch-size 2 or more for each rank.")

    def example(self) -> Tensor:
        return torch.zeros(1, *self.data.shape, device=self.hardware.device)

    def epoch(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of each batch. All ranks must give the same seed."""
        generator = torch.Generator().manual_seed(seed)
        labels = self.train.labels.cpu()
        if self.balanced:
            order = torch.multinomial(
                1 / labels.bincount()[labels], len(labels), True, generator=generator
            )
        else:
            order = torch.randperm(len(labels), generator=generator)
        shape = (self.steps_per_epoch, self.hardware.ranks, self.rank_batch)
        order = order[: shape[0] * shape[1] * shape[2]].view(shape)[:, self.hardware.rank]
        batches = list(order.to(self.train.rows.device))
        for images, targets in self.train.batches(batches, read_ahead=self.data.read_ahead):
            yield images.to(self.hardware.device), targets.to(self.hardware.device)

    def calibration(self, batches: int, seed: int) -> Iterator[Tensor]:
        return (self.normalise(images) for images, _ in itertools.islice(self.epoch(seed), batches))

    def views(self, how: Augmentation, count: int) -> Iterator[Tensor]:
        """Training images as training sees them, the same on every rank and for every seed."""
        sample = self.data.train.divide(count)[0]
        order = torch.randperm(len(sample), generator=torch.Generator().manual_seed(0))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            on_cpu = Normalise(self.data.preprocess, self.normalise.layout)
            for images, _ in sample.batches(order.split(self.rank_batch)):
                yield make_views(images, how, on_cpu)[0].to(self.hardware.device)

    def predict(self, model: nn.Module, split: Split) -> Tensor:
        """The class of every image, in float32, the same on all ranks."""
        classes = torch.zeros(len(split), dtype=torch.long)
        return self._answers(model, split, classes, lambda scores: scores.argmax(1))

    def scores(self, model: nn.Module, split: Split) -> Tensor:
        """Likewise, every output for every image."""
        return self._answers(
            model, split, torch.zeros(len(split), len(self.data.classes)), Tensor.float
        )

    @torch.no_grad()
    @true_float32()
    def _answers(
        self, model: nn.Module, split: Split, zeros: Tensor, read: Callable[[Tensor], Tensor]
    ) -> Tensor:
        hardware = self.hardware
        hardware.share_buffers(model)
        model.eval()
        answers = zeros.to(hardware.device)
        # A small batch may have been chosen to save memory.
        size = max(self.rank_batch, min(32, 2 * self.rank_batch))
        mine = torch.arange(len(split)).split(size)[hardware.rank :: hardware.ranks]
        batches = split.batches(mine, read_ahead=self.data.read_ahead)
        for positions, (images, _) in zip(mine, batches, strict=True):
            answers[positions] = read(model(self.normalise(images.to(hardware.device))))
        return hardware.sum_over_ranks(answers).cpu()

    def validation_accuracy(self, model: nn.Module) -> float:
        right = self.predict(model, self.data.val) == self.data.val.labels
        return 100 * int(right.sum()) / len(right)
