"""Holding a quantised model to its answers in float32."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from prunery.compress.peers import Runner
from prunery.compress.quantization.headroom import in_other_light
from prunery.importers.logit_error import logit_error
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.confidence import probabilities
from prunery_runtime.graph.model_file import ModelFile

# Near ties fall either way under any rounding, so so many lost images show nothing.
_UNLUCKY_IMAGES = 3
# A model is less sure of such pictures, so the same noise moves its probabilities further.
_SLACK_IN_OTHER_LIGHT = 3


class QuantizationError(PruneryError):
    """No quantised form of a model gives its answers."""


@dataclass(frozen=True)
class Tolerances:
    """In points: of accuracy lost, of answers changed, and of how far an image's probabilities
    move on average and at most. Overturning an answer that was 90% sure takes a move of 40."""

    lost: float
    changed: float
    mean_move: float
    largest_move: float
    logit_error: float


@dataclass(frozen=True)
class Samples:
    """Normalised images: `calibration()` gives those that set ranges, and `validation()` those to
    judge on, of which `probes` are a few. Noise is not `real`."""

    calibration: Callable[[], Iterable[np.ndarray]]
    validation: Callable[[], Iterable[np.ndarray]]
    probes: np.ndarray
    labels: np.ndarray | None = None
    real: bool = True


@dataclass(frozen=True)
class Agreement:
    """`fault` is empty if the model is within the tolerances. Accuracy needs labels."""

    fault: str
    logit_error: float = math.nan
    accuracy: float = math.nan


class FloatReference:
    def __init__(
        self, model: ModelFile, run: Runner, samples: Samples, tolerances: Tolerances
    ) -> None:
        self._model, self._samples, self._tolerances = model, samples, tolerances
        self._classifies = model.graph.output_shape[1:] == (1, 1)
        # Not the seed that calibration has.
        self._relit = in_other_light(samples.probes, model.preprocess, seed=1)
        self._on_relit, self.outputs = run(self._relit), self._outputs(run)
        self.accuracy = self._accuracy(self.outputs)

    def judge(self, run: Runner) -> Agreement:
        if fault := self._too_far(run(self._relit), self._on_relit, _SLACK_IN_OTHER_LIGHT):
            return Agreement(f"on brighter, darker or harsher pictures, {fault}")
        found = self._outputs(run)
        fault = self._too_far(found, self.outputs) or self._too_many_changes(found)
        return Agreement(fault, _error(*_finite(found, self.outputs)), self._accuracy(found))

    def _outputs(self, run: Runner) -> np.ndarray:
        # A Dataset that augments then shows each model the same pixels.
        with torch.random.fork_rng(devices=[]):
            return np.concatenate([run(batch) for batch in self._samples.validation()])

    def _chances(self, outputs: np.ndarray) -> np.ndarray:
        return probabilities(outputs.reshape(len(outputs), -1), self._model.ending)

    def _accuracy(self, outputs: np.ndarray) -> float:
        if (labels := self._samples.labels) is None:
            return math.nan
        return 100 * int((self._chances(outputs).argmax(1) == labels).sum()) / len(labels)

    def _too_far(self, found: np.ndarray, expected: np.ndarray, slack: float = 1) -> str:
        found, expected = _finite(found, expected)
        if not (error := _error(found, expected)) <= self._tolerances.logit_error:
            return f"its outputs are off by {error:.0%} of the largest"
        moves = 100 * np.abs(self._chances(found) - self._chances(expected)).max(1)
        if self._classifies and moves.max() > self._tolerances.largest_move:
            return f"a probability moves by {moves.max():.0f} points"
        if self._classifies and moves.mean() > slack * self._tolerances.mean_move:
            return f"its probabilities move by {moves.mean():.1f} points on average"
        return ""

    def _too_many_changes(self, found: np.ndarray) -> str:
        tolerances, count = self._tolerances, len(found)
        ours, theirs = (self._chances(each).argmax(1) for each in _finite(found, self.outputs))
        changed = int((ours != theirs).sum())
        if self._classifies and changed > math.ceil(tolerances.changed * count / 100):
            return f"it changes {changed:,} of {count:,} answers"
        allowed = max(tolerances.lost, 100 * _UNLUCKY_IMAGES / count)
        if (lost := self.accuracy - self._accuracy(found)) > allowed + 1e-9:
            return f"it loses {lost:.2f} points on {count:,} images, and may lose {allowed:.2f}"
        return ""


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """Over the largest output of any image, since one range serves them all."""
    return logit_error(found.reshape(1, -1), expected.reshape(1, -1), least_size=1e-12)


def _finite(found: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without the images on which float32 itself gives a NaN or an infinity."""
    finite = np.isfinite(expected).reshape(len(expected), -1).all(1)
    return (found[finite], expected[finite]) if finite.any() else (np.zeros((1, 1)),) * 2


def growing_counts(most: int) -> Iterator[int]:
    """How many remedies to try in turn: 1, 2, 4, 8, 16, 24, 36 and on to `most`."""
    count = 0
    while count < most:
        count += min(max(count, 1), max(8, count // 2))
        yield min(count, most)
