"""A model as its run would deliver it, and the figures that a budget is judged by."""

import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from prunery.compress.labelled import LabelledImages
from prunery.compress.quantize import quantize
from prunery.compress.timing.interleave import interleaved_ms
from prunery.data.dataset import Data
from prunery.export.to_engine import to_engine
from prunery.importers.capture.capture import capture
from prunery.importers.models.working_copy import copy_of
from prunery.runs.report.accuracy import Change, class_table, percent_right, worst_class_drop
from prunery.runs.result import Measured
from prunery.train.loop import Trainer
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile, encode_model, write_model
from prunery_runtime.graph.shrink import ignores_input, shrink

TIMING_SECONDS = 0.4


def folded(model: nn.Module, data: Data) -> Graph:
    return fold(capture(copy_of(model).cpu().eval(), torch.zeros(1, *data.shape)))


def as_model_file(graph: Graph, data: Data) -> ModelFile:
    preprocess = data.preprocess if data.normalisation_known else None
    return ModelFile(graph, data.named_classes, preprocess)


@dataclass(frozen=True)
class Candidates:
    """Measures the trainer's model, on one rank. `dense_found` has the answers to compare with."""

    trainer: Trainer
    dense_found: np.ndarray
    quantized: bool

    @property
    def images(self) -> LabelledImages:
        """Without the test images, which choose nothing."""
        data = self.trainer.feed.data
        return replace(LabelledImages.of_run(data), test=data.val.divide(1)[0])

    def in_float32(self) -> ModelFile:
        data = self.trainer.feed.data
        return as_model_file(shrink(folded(self.trainer.model, data)), data)

    def keep(self, stage: str) -> Measured:
        """Build the file that would be delivered, keep it beside the stage, and measure it."""
        model, fault = self.in_float32(), None
        if ignores_input(model.graph):
            fault = "No path is left from the image to the answer."
        elif self.quantized:
            try:
                model, _ = quantize(model, self.images)
            except PruneryError as error:
                fault = str(error)
        measured = self.measure(model, len(self.dense_found))
        if fault:
            measured["fault"] = fault
        else:
            write_model(model, self.trainer.folder.stage_model(stage))
        return measured

    def measure(self, model: ModelFile, most_images: int) -> Measured:
        data, engine = self.trainer.feed.data, to_engine(model)
        some = data.val.spread(most_images)
        val = data.val.select(some)
        labels, found = val.labels.numpy(), self.images.predictions(engine, val)
        table = class_table(data.classes, labels, found, self.dense_found[some.numpy()])
        change = Change.of(table)
        return Measured(
            file_bytes=len(encode_model(model)),
            latency_ms=busy_ms(engine, TIMING_SECONDS),
            val_accuracy=percent_right(labels, found),
            drop=change.drop,
            drop_error=change.error,
            class_drop=worst_class_drop(table),
        )


def busy_ms(engine: Engine, seconds: float) -> float:
    """One image on one thread, by the thread's own clock, which stops while others run."""
    image = np.random.default_rng(0).standard_normal((1, *engine.input_shape), np.float32)
    return interleaved_ms({0: partial(engine, image)}, seconds, clock=time.thread_time)[0]
