"""Photos decoded once and kept on the disk, so that memory does not grow with their number."""

import tempfile
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from prunery_runtime.images.preprocess import Preprocess


class PhotoStore:
    """Their centred squares, in a file in `folder` that goes when it is closed.

    `watch` is told from time to time how many it holds, and how many are still to come.
    """

    def __init__(
        self, side: int, folder: Path, watch: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        self.side, self.watch = side, watch
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()
        self._places: dict[Hashable, int] = {}

    def close(self) -> None:
        self._file.close()

    def report(self, to_come: int) -> None:
        self.watch(len(self._places), to_come)

    def put(self, key: Hashable, picture: Image.Image) -> None:
        pixels = Preprocess().fit(picture, (3, self.side, self.side)).transpose(1, 2, 0).tobytes()
        with self._lock:
            self._file.seek(self._places.setdefault(key, len(self._places) * len(pixels)))
            self._file.write(pixels)

    def read(self, keys: Sequence[Hashable]) -> np.ndarray:
        pixels = np.empty((len(keys), self.side, self.side, 3), np.uint8)
        with self._lock:
            for key, each in zip(keys, pixels, strict=True):
                self._file.seek(self._places[key])
                self._file.readinto(each.data)
        return pixels.transpose(0, 3, 1, 2)
