"""Running a model file."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from prunery.engine.lower import lower
from prunery.engine.program import Program
from prunery.engine.target import host_targets
from prunery.errors import ModelFileError, PruneryError
from prunery.graph.model_file import read_model
from prunery.images.decode import ImageLike
from prunery.images.preprocess import fit
from prunery.runs.folder import model_path

MAX_THREADS = 256
_DEFAULT_THREADS_AT_MOST = 8
# About half a millisecond, in vector operations. Waking a thread takes a fifth of that.
_LEAST_WORK_TO_SHARE = 1_000_000
_PICTURES_AT_ONCE = 64


@dataclass(frozen=True)
class Prediction:
    label: str
    probability: float
    index: int


class Engine:
    """Native code for one model. Calls release the GIL, and may come from several threads.

    `threads` defaults to the cores available, up to 8, and `isa` to the best the processor has.
    """

    def __init__(
        self, path: str | Path, threads: int | None = None, *, isa: str | None = None
    ) -> None:
        targets = host_targets()
        self.isa = isa or next(iter(targets))
        if self.isa not in targets:
            raise PruneryError(f"This processor runs {', '.join(targets)}, not {isa}.")
        self.threads = (
            min(_available_cores(), _DEFAULT_THREADS_AT_MOST) if threads is None else threads
        )
        if not isinstance(self.threads, int) or not 1 <= self.threads <= MAX_THREADS:
            raise PruneryError(f"threads must be from 1 to {MAX_THREADS}, not {threads}.")
        model = read_model(model_path(path), keep_sparse=True)
        graph = model.graph
        self.input_shape, self.preprocess = graph.input_shape, model.preprocess
        self.classes = model.classes or tuple(map(str, range(graph.output_shape[0])))
        self._output_shape = graph.output_shape[:1] if graph.flat_output else graph.output_shape
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                plan = lower(graph)
                # Their weights can then go layer by layer, as the tables are made.
                del model, graph
                self._program = Program(plan, targets[self.isa], self.threads)
        except ModelFileError as error:
            raise ModelFileError(f"{path} is past a limit of the engine: {error}.") from None
        self._idle_arenas: list[np.ndarray] = []
        self._helpers = ThreadPoolExecutor(max(1, self.threads - 1), "prunery")

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """Logits for normalised float32 images, NCHW."""
        batch = np.asarray(batch)
        if batch.shape[1:] != self.input_shape or batch.dtype.kind != "f":
            raise PruneryError(
                f"The model takes normalised floats of shape (N, {str(self.input_shape)[1:]}, "
                f"not {batch.dtype} of shape {batch.shape}. For pictures, use predict."
            )
        batch = np.ascontiguousarray(batch, np.float32)
        count, threads = len(batch), self.threads
        logits = np.empty((count, *self._output_shape), np.float32)
        if threads == 1 or count * self._program.work < _LEAST_WORK_TO_SHARE:
            self._run_images(batch, logits)
            return logits
        # Whole images share out best. Those left over are shared layer by layer.
        together = count % threads if self._program.work >= _LEAST_WORK_TO_SHARE else 0
        if count > together:
            shares = (np.array_split(each[together:], threads) for each in (batch, logits))
            self._share([partial(self._run_images, *pair) for pair in zip(*shares, strict=True)])
        for number in range(together):
            self._run_together(batch[number], logits[number])
        return logits

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """The likeliest class of each picture, given as a path or a PIL image."""
        if self.preprocess is None:
            raise PruneryError(
                "This model file records no normalisation, so it cannot take pictures. Save it "
                "with preprocess={'mean': ..., 'std': ...}, or call the engine on a batch."
            )
        pictures = [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)
        predictions = []
        for start in range(0, len(pictures), _PICTURES_AT_ONCE):
            pixels = [
                fit(each, self.input_shape) for each in pictures[start : start + _PICTURES_AT_ONCE]
            ]
            for logits in self(self.preprocess.normalise(np.stack(pixels))):
                best = int(logits.argmax())
                probability = 1 / float(np.exp(logits - logits[best]).sum())
                predictions.append(Prediction(self.classes[best], probability, best))
        return predictions

    def profile(self, repeats: int = 20) -> list[dict[str, Any]]:
        """Each step's layer, kernel, channels, MACs and median time on one thread."""
        program, arena = self._program, self._take_arena()
        arena[program.input] = np.random.default_rng(0).normal(size=arena[program.input].shape)
        seconds = np.median([program.time_steps(arena) for _ in range(repeats)], axis=0)
        return [
            label | {"ms": 1e3 * float(s)} for label, s in zip(program.labels, seconds, strict=True)
        ]

    def _take_arena(self) -> np.ndarray:
        try:
            return self._idle_arenas.pop()
        except IndexError:
            return self._program.memory.new_arena()

    def _run_images(self, images: np.ndarray, logits: np.ndarray) -> None:
        arena = self._take_arena()
        self._program.run_images(arena, images, logits)
        self._idle_arenas.append(arena)

    def _run_together(self, image: np.ndarray, logits: np.ndarray) -> None:
        program, arena, flags = self._program, self._take_arena(), self._program.new_flags()
        arena[program.input] = image.ravel()
        self._share([partial(program.run_together, arena, flags, n) for n in range(self.threads)])
        logits.ravel()[:] = arena[program.output]
        self._idle_arenas.append(arena)

    def _share(self, tasks: list[Callable[[], None]]) -> None:
        """A task that no helper has started runs here: helpers may be busy, or lost in a fork."""
        futures = [self._helpers.submit(task) for task in tasks[1:]]
        tasks[0]()
        for task, future in zip(tasks[1:], futures, strict=True):
            if future.cancel():
                task()
            else:
                future.result()


def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
