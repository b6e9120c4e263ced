"""Labelled images, held in memory or read on demand."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunery_runtime.images.decode import ImageLike
from prunery_runtime.images.preprocess import ImageShape, Preprocess

Reader = Callable[[list[int]], Tensor]
Originals = Callable[[int], ImageLike]
CHUNK = 256
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Split:
    """Images are NCHW, either uint8 or floats on a scale of 0 to 1.

    `rows` says which images of `source` belong to this split. `originals` gives a row's picture
    as the user has it, at its own size. `hashes` has each row's `image_hash`, unless the
    images change at random.
    """

    source: Tensor | Reader
    rows: Tensor
    labels: Tensor
    files: Sequence[str] | None = None
    originals: Originals | None = None
    hashes: Sequence[str] | None = None

    @classmethod
    def whole(
        cls,
        source: Tensor | Reader,
        labels: Sequence[int] | np.ndarray | Tensor,
        files: Sequence[str] | None = None,
        originals: Originals | None = None,
        hashes: Sequence[str] | None = None,
    ) -> "Split":
        rows = torch.arange(len(labels))
        return cls(source, rows, torch.as_tensor(labels).long(), files, originals, hashes)

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, positions: Tensor) -> "Split":
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def name(self, position: int) -> str:
        row = int(self.rows[position])
        return self.files[row] if self.files else f"image {row}"

    def images(self, positions: Tensor) -> Tensor:
        rows = self.rows[positions]
        return self.source[rows] if isinstance(self.source, Tensor) else self.source(rows.tolist())

    def to(self, device: torch.device) -> "Split":
        if not isinstance(self.source, Tensor):
            return self
        source, rows, labels = (each.to(device) for each in (self.source, self.rows, self.labels))
        return replace(self, source=source, rows=rows, labels=labels)

    def original(self, position: int) -> ImageLike | None:
        return self.originals(int(self.rows[position])) if self.originals else None

    def spread(self, most: int) -> Tensor:
        """Positions spread evenly, so over every class."""
        return torch.linspace(0, len(self) - 1, min(most, len(self))).round().long()

    def chunks(self, shape: ImageShape) -> Iterator[Tensor]:
        """Every image in order, in pieces whose memory does not grow with `shape`."""
        count = max(1, min(CHUNK, _VALUES_AT_ONCE // math.prod(shape)))
        return map(self.images, torch.arange(len(self)).split(count) if len(self) else ())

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

    def divide(self, count: int) -> tuple["Split", "Split"]:
        """`count` images and the rest, drawn by position alone, the same for every seed."""
        # NumPy promises never to change the legacy generator's stream.
        order = torch.from_numpy(np.random.RandomState(0).permutation(len(self)))
        return self.select(order[:count].sort().values), self.select(order[count:].sort().values)


@dataclass(frozen=True)
class Source:
    """A dataset as it was found, before any split is drawn."""

    train: Split
    val: Split | None
    test: Split | None
    classes: tuple[str, ...]
    shape: ImageShape
    # Set when the images came already normalised: how they were mapped back to pixels.
    normalised_by: Preprocess | None = None
    normalisation_known: bool = True
    # A user's Dataset may give other pixels each time, and may draw random numbers to do so.
    repeatable: bool = True
    # The fields of Preprocess that repeat a Dataset's own resizing.
    resizing: Mapping[str, Any] = field(default_factory=dict)
    # The names that a Dataset gives its class numbers. They stay out of the digest, so that a run
    # which knew only the numbers resumes.
    names: tuple[str, ...] = ()
    # What was left out, or may have been misread.
    notes: tuple[str, ...] = ()
    # Then there are no classes, and every label is 0 until a model gives them.
    unlabelled: bool = False
    # A published dataset never changes, and its protocol holds out an exact number of images.
    by_position: bool = False
    # The user's own loader draws each class equally often.
    balanced: bool = False


def unit_scale(images: Tensor) -> Tensor:
    return images.float() / 255 if images.dtype == torch.uint8 else images


def image_hash(image: Any) -> str:
    """The start of the SHA-256 of a file, or of pixels. A JPEG's pixels depend on the decoder."""
    if isinstance(image, str | Path):
        image = Path(image).read_bytes()
    content = image if isinstance(image, bytes) else np.asarray(image).tobytes()
    return hashlib.sha256(content).hexdigest()[:16]
