"""Running a model file."""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from prunery_runtime.engine.forks import no_fork
from prunery_runtime.engine.lowering.bands import in_bands
from prunery_runtime.engine.lowering.geometry import FLOAT32
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.lowering.stacking import stacked
from prunery_runtime.engine.lowering.steps import Lowered
from prunery_runtime.engine.planning.program import plan
from prunery_runtime.engine.running import cache
from prunery_runtime.engine.running.loaded import LoadedProgram
from prunery_runtime.engine.running.threads import available_cores, share
from prunery_runtime.engine.target import Target, host_targets, level_one_cache
from prunery_runtime.errors import ModelFileError, PruneryError
from prunery_runtime.graph.confidence import Confidence, class_scores, probabilities, spreads
from prunery_runtime.graph.model_file import ModelFile, read_model
from prunery_runtime.graph.record import Shape
from prunery_runtime.images.decode import ImageLike, pictures
from prunery_runtime.images.preprocess import Preprocess
from prunery_runtime.paths import model_path

MAX_THREADS = 256
_DEFAULT_THREADS_AT_MOST = 8
# In vector operations: about half a millisecond, of which waking a thread takes a fifth; and
# about twenty milliseconds, after which Python gets the chance to see Ctrl-C.
_LEAST_WORK_TO_SHARE = 1_000_000
_MOST_WORK_IN_A_CALL = 50_000_000
_VALUES_DECODED_AT_ONCE = 1 << 23
# A share of a core's second cache.
_BAND_BYTES = 256 << 10


@dataclass(frozen=True)
class Prediction:
    """Only a picture's likeliest class can be `sure`."""

    label: str
    probability: float
    index: int
    sure: bool = False


class _Facts(NamedTuple):
    input_shape: Shape
    output_shape: tuple[int, ...]
    preprocess: Preprocess | None
    classes: tuple[str, ...]
    ending: str
    confidence: Confidence
    is_integer: bool


class Engine:
    """Native code for one model. Calls release the GIL, and may come from several threads.

    `path` is a model file, a run folder, or a model that is in no file yet.
    `threads` defaults to the cores available, up to 8, and `isa` to the best the processor has.
    """

    @no_fork()
    def __init__(
        self, path: str | Path | ModelFile, threads: int | None = None, *, isa: str | None = None
    ) -> None:
        targets = host_targets()
        self.isa = isa or next(iter(targets))
        if self.isa not in targets:
            raise PruneryError(f"This processor runs {', '.join(targets)}, not {isa}.")
        self.threads = (
            min(available_cores(), _DEFAULT_THREADS_AT_MOST) if threads is None else threads
        )
        if not isinstance(self.threads, int) or not 1 <= self.threads <= MAX_THREADS:
            raise PruneryError(f"threads must be from 1 to {MAX_THREADS}, not {threads}.")
        self._source = path if isinstance(path, ModelFile) else model_path(path).absolute()
        self._file_state = _state(self._source)
        self._stack: LoadedProgram | None = None
        target, entry = targets[self.isa], None
        if isinstance(self._source, Path):
            entry = cache.entry_for(self._source, target, self.threads, level_one_cache())
        if kept := entry and cache.fetch(entry):
            facts, self._loaded = kept[0], LoadedProgram(*kept[1:])
        else:
            facts, self._loaded = _compile(path, target, self.threads)
            if entry and _state(self._source) == self._file_state:
                program = self._loaded.program
                cache.keep(entry, (facts, program, self._loaded.functions), program.tables.nbytes)
        self.input_shape, self._output_shape, self.preprocess = facts[:3]
        self.classes, self.ending, self.confidence, self._stack_is_due = facts[3:]

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """The model's outputs for normalised float32 images, NCHW."""
        batch = np.asarray(batch)
        if batch.shape[1:] != self.input_shape or batch.dtype.kind != "f":
            raise PruneryError(
                f"The model takes normalised floats of shape (N, {str(self.input_shape)[1:]}, "
                f"not {batch.dtype} of shape {batch.shape}. For pictures, use predict."
            )
        batch = np.ascontiguousarray(batch, np.float32)
        logits = np.empty((len(batch), *self._output_shape), np.float32)
        work = self._loaded.program.work
        if len(batch) * work < _LEAST_WORK_TO_SHARE or len(batch) == self.threads == 1:
            self._loaded.run_images(batch, logits)
            return logits
        # Whole images share out best. Those left over are shared layer by layer.
        together = len(batch) % self.threads if work >= _LEAST_WORK_TO_SHARE else 0
        if len(batch) > together:
            self._run_apart(batch[together:], logits[together:])
        for number in range(together):
            self._loaded.run_together(batch[number], logits[number], self.threads)
        return logits

    def _run_apart(self, batch: np.ndarray, logits: np.ndarray) -> None:
        most = max(1, _MOST_WORK_IN_A_CALL // self._loaded.program.work)
        size = -(-len(batch) // (self.threads * -(-len(batch) // (most * self.threads))))
        lanes = self._loaded.program.target.lanes(FLOAT32)
        fills_lanes = len(batch) >= lanes * self.threads
        if fills_lanes and self._stack_is_due:
            self._make_stack()
        stack = self._stack if fills_lanes else None
        size = lanes if stack else size
        starts = iter(range(0, len(batch), size))

        def take_images(_thread: int) -> None:
            for at in starts:
                # A stack takes as long however few of its lanes are in use.
                run = (
                    stack.run_stack
                    if stack and len(batch) - at > size // 2
                    else self._loaded.run_images
                )
                run(batch[at : at + size], logits[at : at + size])

        try:
            share(take_images, self.threads)
        finally:
            # After Ctrl-C, this leaves the helpers nothing more to take.
            list(starts)

    @no_fork()
    def _make_stack(self) -> None:
        """A second program, for batches. It gives the same bits, so it is only made when first
        needed, and done without if the file has changed since."""
        if not self._stack_is_due:
            return
        self._stack_is_due, target = False, self._loaded.program.target
        with contextlib.suppress(ModelFileError, MemoryError), np.errstate(all="ignore"):
            model = _read(self._source)
            if _state(self._source) == self._file_state:
                steps = stacked(steps_of(model), target.lanes(FLOAT32))
                self._stack = LoadedProgram(plan(steps, target, 1)) if steps else None

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """The likeliest class of each picture: a path, a PIL image, an array, or a file's bytes."""
        return [best for (best,) in self.rank(images, 1)]

    def rank(
        self, images: ImageLike | Iterable[ImageLike], top: int | None = None
    ) -> list[list[Prediction]]:
        """Each picture's `top` classes, by default all, the likeliest first."""
        preprocess = self._checked_for_ranking(top)
        _import_decoders()
        given, ranked = iter(pictures(images, self.input_shape[0])), []
        at_once = max(self.threads, _VALUES_DECODED_AT_ONCE // int(np.prod(self.input_shape)))
        fitted = (preprocess.fit(each, self.input_shape) for each in given)
        while pixels := list(itertools.islice(fitted, at_once)):
            ranked += self.rank_fitted(np.stack(pixels), top)
        return ranked

    def rank_fitted(self, pixels: np.ndarray, top: int | None = None) -> list[list[Prediction]]:
        """As `rank`, for pictures that `preprocess.fit` has fitted, stacked as uint8 NCHW."""
        preprocess, pixels = self._checked_for_ranking(top), np.asarray(pixels)
        if pixels.shape[1:] != self.input_shape or pixels.dtype != np.uint8:
            raise PruneryError(
                f"Fitted pictures are uint8 of shape (N, {str(self.input_shape)[1:]}, "
                f"not {pixels.dtype} of shape {pixels.shape}. For other pictures, use rank."
            )
        if not len(pixels):
            return []
        outputs = self(preprocess.normalise(pixels)).reshape(len(pixels), -1)
        if not np.isfinite(outputs).all():
            raise PruneryError("The model's outputs for a picture are NaN or infinite.")
        chances = probabilities(outputs, self.ending, self.confidence.temperature)
        are_sure = self.confidence.is_sure(chances, spreads(pixels)).tolist()
        # By score, since the least likely classes' probabilities may all round to zero.
        orders = np.argsort(-class_scores(outputs, self.ending), kind="stable")[:, :top].tolist()
        return [
            [Prediction(self.classes[n], float(row[n]), n, sure and n == order[0]) for n in order]
            for row, order, sure in zip(chances, orders, are_sure, strict=True)
        ]

    def _checked_for_ranking(self, top: int | None) -> Preprocess:
        if self.preprocess is None:
            raise PruneryError(
                "This model file records no normalisation, so it cannot take pictures. Save it "
                "with preprocess={'mean': ..., 'std': ...}, or call the engine on a batch."
            )
        if max(self._output_shape[1:], default=1) > 1:
            raise PruneryError(f"The model gives maps of {self._output_shape}, not class scores.")
        if top is not None and (not isinstance(top, int | np.integer) or top < 1):
            raise PruneryError(f"top must be a whole number of at least 1, not {top!r}.")
        return self.preprocess

    def profile(self, repeats: int = 20) -> list[dict[str, Any]]:
        """Each step's layer, kernel, channels, MACs and median time on one thread."""
        image = np.random.default_rng(0).standard_normal(self.input_shape, np.float32)
        seconds = np.median([self._loaded.time_steps(image) for _ in range(repeats)], axis=0)
        labels = self._loaded.program.labels
        return [label | {"ms": 1e3 * float(s)} for label, s in zip(labels, seconds, strict=True)]


def _compile(
    source: str | Path | ModelFile, target: Target, threads: int
) -> tuple[_Facts, LoadedProgram]:
    model = _read(source)
    graph, is_integer = model.graph, model.ranges is not None
    outputs = graph.output_shape[:1] if graph.flat_output else graph.output_shape
    facts = _Facts(
        graph.input_shape,
        outputs,
        model.preprocess,
        model.class_names,
        model.ending,
        model.confidence_or_default,
        is_integer,
    )
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            lowered = steps_of(model)
            # Their weights can then go layer by layer, as the tables are made.
            del model, graph
            return facts, LoadedProgram(plan(lowered, target, threads))
    except ModelFileError as error:
        fault = f"is past a limit of the engine: {error}"
    except MemoryError:
        fault = "needs more memory than this process can have"
    if not isinstance(source, ModelFile):
        raise ModelFileError(f"{source} {fault}.")
    shape = "x".join(map(str, facts.input_shape))
    raise ModelFileError(f"The model, on images of {shape}, {fault}. Smaller images may fit.")


def steps_of(model: ModelFile) -> Lowered:
    return in_bands(lower(model.graph, model.ranges), _BAND_BYTES)


@functools.cache
@no_fork()
def _import_decoders() -> None:
    """Pillow would import each at its first picture."""
    Image.init()


def _read(source: str | Path | ModelFile) -> ModelFile:
    if isinstance(source, ModelFile):
        return source
    return read_model(model_path(source), keep_sparse=True)


def _state(source: Path | ModelFile) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        if isinstance(source, Path):
            found = source.stat()
            return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return None
