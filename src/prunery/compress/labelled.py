"""A dataset's images as a model file takes them, to calibrate and score it in any runtime."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from prunery.compress.peers import Runner
from prunery.compress.quantization.agreement import Samples
from prunery.compress.quantization.int16 import Quantized
from prunery.data.dataset import Data
from prunery.data.split import Split, unit_scale
from prunery.runs.report.accuracy import at_chance, percent_right
from prunery.runs.result import Quantization
from prunery.terminal import progress
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryWarning
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.images.preprocess import ImageShape, Preprocess

_CALIBRATION_IMAGES = 256
_PROBES = 32


@dataclass(frozen=True)
class LabelledImages:
    train: Split
    val: Split
    test: Split
    shape: ImageShape
    preprocess: Preprocess
    ending: str = "logits"
    # Then the labels are a model's answers.
    unlabelled: bool = False
    val_may_be_seen: bool = False

    @classmethod
    def of_run(cls, data: Data) -> "LabelledImages":
        return cls(
            data.train,
            data.val,
            data.test,
            data.shape,
            data.preprocess,
            unlabelled=data.unlabelled,
            val_may_be_seen=data.val_may_be_seen,
        )

    @property
    def threads(self) -> int:
        """For a runtime that scores them."""
        return torch.get_num_threads()

    def calibration(self) -> Iterator[np.ndarray]:
        """Training images drawn at random, since a folder's come class by class."""
        return batches(self.train.divide(_CALIBRATION_IMAGES)[0], self.shape, self.preprocess)

    def samples(self) -> Samples:
        """To quantise by. The test images are not among them."""
        few = self.val.select(self.val.spread(_PROBES))
        probes = next(batches(few, self.shape, self.preprocess))
        validation = partial(batches, self.val, self.shape, self.preprocess)
        return Samples(self.calibration, validation, probes, self.val.labels.numpy())

    def outputs(self, run: Runner, split: Split) -> np.ndarray:
        """A row for each image."""
        found = []
        # A Dataset that augments then shows each model the same pixels.
        with progress() as bar, torch.random.fork_rng(devices=[]):
            task = bar.add_task("Scoring", total=len(split))
            for images in batches(split, self.shape, self.preprocess):
                found.append(run(images).reshape(len(images), -1))
                bar.advance(task, len(images))
        return np.concatenate(found)

    def likeliest(self, outputs: np.ndarray) -> np.ndarray:
        """As in `predict`, a single output speaks for the second of two classes."""
        if outputs.shape[1] > 1:
            return outputs.argmax(1)
        return (outputs[:, 0] > (0.5 if self.ending == "probabilities" else 0)).astype(np.int64)

    def predictions(self, run: Runner, split: Split) -> np.ndarray:
        return self.likeliest(self.outputs(run, split))

    def accuracy(self, run: Runner, split: Split) -> float:
        return percent_right(split.labels.numpy(), self.predictions(run, split))

    def int16_figures(self, float32: ModelFile, int16: Quantized) -> Quantization:
        return {
            "number": "int16",
            "val_images": len(self.val),
            "float_val_accuracy": int16.float_accuracy,
            "int16_val_accuracy": int16.agreement.accuracy,
            "float_test_accuracy": self.accuracy(Engine(float32, self.threads), self.test),
            "logit_error": int16.agreement.logit_error,
            "weights_16bit": int16.weights_16bit,
            "in_float32": int16.in_float32,
        }

    def warn_if_at_chance(self, run: Runner) -> None:
        sample = self.val.divide(_CALIBRATION_IMAGES)[0]
        if self.unlabelled:
            if len(sample) > 1 and len(torch.cat([sample.labels, self.test.labels]).unique()) == 1:
                warnings.warn(
                    "The model always gives one answer on this dataset, so a loss cannot show. "
                    "Check that it has the model's own kind of images.",
                    PruneryWarning,
                    1,
                )
        elif at_chance(sample.labels.numpy(), self.predictions(run, sample)):
            warnings.warn(
                "The model is no better than chance on this dataset, so a loss cannot show. "
                "Check that it has the model's own kind of images, and its classes in order.",
                PruneryWarning,
                1,
            )


def batches(split: Split, shape: ImageShape, preprocess: Preprocess) -> Iterator[np.ndarray]:
    return (preprocess.standardise(unit_scale(each).numpy()) for each in split.chunks(shape))
