"""Labelled images as tensors, held in memory or read on demand."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prunery.data.selection import CHUNK, Selection


@dataclass(frozen=True)
class Split(Selection[Tensor]):
    @staticmethod
    def _array(values: Any) -> Tensor:
        return torch.as_tensor(values)

    @classmethod
    def of(cls, found: Selection) -> "Split":
        """The same images, with nothing copied."""
        source = found.source if callable(found.source) else cls._array(found.source)
        rows, labels = cls._array(found.rows), cls._array(found.labels)
        return cls(source, rows, labels, found.files, found.originals, found.hashes)

    def to(self, device: torch.device) -> "Split":
        if not isinstance(self.source, Tensor):
            return self
        source, rows, labels = (each.to(device) for each in (self.source, self.rows, self.labels))
        return replace(self, source=source, rows=rows, labels=labels)

    def spread(self, most: int) -> Tensor:
        """Positions spread evenly, so over every class."""
        return torch.linspace(0, len(self) - 1, min(most, len(self))).round().long()

    def batches(
        self, order: Sequence[Tensor] | None = None, *, read_ahead: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Images and labels for each tensor of positions; by default every image, in order."""
        order = torch.arange(len(self)).split(CHUNK) if order is None else order
        if not read_ahead or not order:
            yield from ((self.images(each), self.labels[each]) for each in order)
            return
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.images, order[0])
            for number, positions in enumerate(order, 1):
                images = coming.result()
                if number < len(order):
                    coming = reader.submit(self.images, order[number])
                yield images, self.labels[positions]


def at_side(split: Split, side: int) -> Split:
    """Its square images, scaled as they are read."""

    def read(rows: list[int]) -> Tensor:
        images = split.read(torch.tensor(rows))
        return functional.interpolate(images, side, mode="bilinear", antialias=True)

    return replace(split, source=read)


def unit_scale(images: Tensor) -> Tensor:
    return images.float() / 255 if images.dtype == torch.uint8 else images
