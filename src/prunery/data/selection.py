"""Labelled images as they were found. Choosing among them needs no torch."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np

from prunery_runtime.images.decode import ImageLike
from prunery_runtime.images.preprocess import ImageShape, Preprocess

# NumPy's array, or in a `Split`, torch's tensor.
Array = TypeVar("Array", bound=Any)
Originals = Callable[[int], ImageLike]
CHUNK = 256
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Selection(Generic[Array]):
    """Images are NCHW, either uint8 or floats on a scale of 0 to 1.

    `source` holds them, or reads given rows, and `rows` says which of them are selected.
    `originals` gives a row's picture as the user has it, at its own size. `hashes` has each row's
    `image_hash`, unless the images change at random.
    """

    source: Array | Callable[[list[int]], Array | np.ndarray]
    rows: Array
    labels: Array
    files: Sequence[str] | None = None
    originals: Originals | None = None
    hashes: Sequence[str] | None = None

    @staticmethod
    def _array(values: Any) -> Any:
        return np.asarray(values)

    @classmethod
    def whole(
        cls,
        source: Array | Callable[[list[int]], Array | np.ndarray],
        labels: Sequence[int] | np.ndarray | Array,
        files: Sequence[str] | None = None,
        originals: Originals | None = None,
        hashes: Sequence[str] | None = None,
    ) -> Self:
        rows, numbers = np.arange(len(labels)), np.asarray(labels).astype(np.int64)
        return cls(source, cls._array(rows), cls._array(numbers), files, originals, hashes)

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, positions: Array | np.ndarray) -> Self:
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def renumbered(self, numbers: np.ndarray) -> Self:
        """With `numbers[n]` for each label n."""
        return replace(self, labels=self._array(numbers[np.asarray(self.labels)]))

    def name(self, position: int) -> str:
        row = int(self.rows[position])
        return self.files[row] if self.files else f"image {row}"

    def read(self, rows: Array) -> Array:
        source = self.source
        return self._array(source(rows.tolist())) if callable(source) else source[rows]

    def images(self, positions: Array | slice) -> Array:
        return self.read(self.rows[positions])

    def original(self, position: int) -> ImageLike | None:
        return self.originals(int(self.rows[position])) if self.originals else None

    def chunks(self, shape: ImageShape) -> Iterator[Array]:
        """Every image in order, in pieces whose memory does not grow with `shape`."""
        count = max(1, min(CHUNK, _VALUES_AT_ONCE // math.prod(shape)))
        return (self.images(slice(at, at + count)) for at in range(0, len(self), count))

    def divide(self, count: int) -> tuple[Self, Self]:
        """`count` images and the rest, drawn by position alone, the same for every seed."""
        # NumPy promises never to change the legacy generator's stream.
        order = np.random.RandomState(0).permutation(len(self))
        return self.select(np.sort(order[:count])), self.select(np.sort(order[count:]))


@dataclass(frozen=True)
class Source:
    """A dataset as it was found, before any split is drawn."""

    train: Selection
    val: Selection | None
    test: Selection | None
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


def image_hash(image: Any) -> str:
    """The start of the SHA-256 of a file, or of pixels. A JPEG's pixels depend on the decoder."""
    if isinstance(image, str | Path):
        image = Path(image).read_bytes()
    content = image if isinstance(image, bytes) else np.asarray(image).tobytes()
    return hashlib.sha256(content).hexdigest()[:16]
