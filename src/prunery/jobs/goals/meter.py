"""Measuring the models that a run passes, and keeping what its course depends on in goal.json."""

import math
import statistics
import time
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from prunery.convert.capture import capture
from prunery.convert.to_engine import to_engine
from prunery.engine.engine import Engine
from prunery.engine.lowering.geometry import FLOAT32, INT16
from prunery.engine.target import host_targets
from prunery.graph.fold import fold
from prunery.graph.graph import Graph
from prunery.graph.model_file import ModelFile, encode_model, write_model
from prunery.graph.shrink import shrink
from prunery.jobs.goals.drop import estimate_drop
from prunery.jobs.labelled import LabelledImages, batches
from prunery.jobs.quantize import quantize
from prunery.models.working_copy import copy_of
from prunery.pruning.costs import Costs, size_costs, time_costs
from prunery.pruning.scope import sparsity_of
from prunery.quantization.calibrate import calibrate
from prunery.quantization.int16 import to_int16
from prunery.recipes.context import Context
from prunery.recipes.straight_through import StraightThrough
from prunery.reports.accuracy import class_table, percent_right, worst_class_drop
from prunery.runs.folder import read_versioned, write_versioned
from prunery.runs.result import Point
from prunery.training.loop import Trainer

TIMING_SECONDS = 0.4
_TURNS = 20
_MOST_VALIDATION = 10_000
# For a model in mid-training, which is only drawn.
_QUICK_CALIBRATION, _QUICK_VALIDATION = 16, 1000


class Meter:
    """Only the first rank measures, and each thing once: a resumed run reads it back."""

    def __init__(self, settings: StraightThrough, trainer: Trainer, context: Context) -> None:
        self.trainer, self.data = trainer, context.feed.data
        self.val = self.data.val.select(self.data.val.spread(_MOST_VALIDATION))
        self.dense_logits = _as_logits(context.feed.scores(context.dense, self.val).numpy())
        self.number = INT16 if settings.quantize == "int16" else FLOAT32
        hardware, path = trainer.hardware, trainer.folder.goal
        stored: dict[str, Any] = {}
        if hardware.leads and path.exists():
            stored = read_versioned(path, "costs", "points", cure=" Delete it and run again.")
        elif hardware.leads:
            stored = {"costs": self._formulas(context.dense), "points": {}}
        self.stored = hardware.from_leader(stored)
        self.costs = {name: Costs.from_dict(each) for name, each in self.stored["costs"].items()}
        self.goal = self.costs[str(settings.goal)]
        self._write()

    def cost_kept(self) -> float:
        masks = {name: weight != 0 for name, weight in self.trainer.weights.items()}
        return self.goal.of_weights(masks) / self.goal.of_dense(masks)

    def measure(self, name: str, *, settled: bool) -> Point:
        """The trainer's model. A `settled` one is built as the run would deliver it, and kept."""
        points, hardware = self.stored["points"], self.trainer.hardware
        if name not in points:
            with torch.random.fork_rng(devices=[]):
                point = self._measure(name, settled) if hardware.leads else None
            points[name] = hardware.from_leader(point)
            self._write()
        return points[name].copy()

    def recorded(self, prefix: str) -> list[Point]:
        return [each for name, each in self.stored["points"].items() if name.startswith(prefix)]

    def _write(self) -> None:
        if self.trainer.hardware.leads:
            self.trainer.check_folder()
            write_versioned(self.trainer.folder.goal, self.stored)

    def _folded(self, model: nn.Module) -> Graph:
        return fold(capture(copy_of(model).cpu().eval(), torch.zeros(1, *self.data.shape)))

    def _formulas(self, dense: nn.Module) -> dict[str, object]:
        graph, layers = self._folded(dense), self.trainer.weights
        vector_bytes = next(iter(host_targets().values())).vector_bytes
        return {
            "speed": asdict(time_costs(graph, layers, self.number, vector_bytes)),
            "size": asdict(size_costs(layers, self.number)),
        }

    @cached_property
    def _images(self) -> LabelledImages:
        """Without the test images, which choose nothing."""
        return replace(LabelledImages.of_run(self.data), test=self.data.val.divide(1)[0])

    def _build(self, settled: bool) -> ModelFile:
        data = self.data
        preprocess = data.preprocess if data.normalisation_known else None
        model = ModelFile(shrink(self._folded(self.trainer.model)), data.named_classes, preprocess)
        if self.number == FLOAT32:
            return model
        if settled:
            return quantize(model, self._images, for_goal=True)[0]
        few = batches(data.train.divide(_QUICK_CALIBRATION)[0], data.shape, data.preprocess)
        return to_int16(model, calibrate(model.graph, few))

    def _measure(self, name: str, settled: bool) -> Point:
        model, data = self._build(settled), self.data
        if settled:
            write_model(model, self.trainer.folder.stage_model(name))
        engine = to_engine(model)
        some = self.val.spread(len(self.val) if settled else _QUICK_VALIDATION)
        val, dense = self.val.select(some), self.dense_logits[some.numpy()]
        scores = [engine(images) for images in batches(val, data.shape, data.preprocess)]
        logits = _as_logits(np.concatenate(scores))
        labels, found = val.labels.numpy(), logits.argmax(1)
        drop = estimate_drop(labels, dense, logits)
        return Point(
            name=name,
            settled=settled,
            cost_kept=self.cost_kept(),
            sparsity=sparsity_of(self.trainer.weights.values()),
            file_bytes=len(encode_model(model)),
            latency_ms=busy_ms(engine, TIMING_SECONDS),
            val_accuracy=percent_right(labels, found),
            counted_drop=drop.counted,
            class_drop=worst_class_drop(class_table(data.classes, labels, found, dense.argmax(1))),
            drop=drop.estimate,
            drop_error=drop.error,
        )


def _as_logits(scores: np.ndarray) -> np.ndarray:
    within = bool(((scores >= 0) & (scores <= 1)).all())
    return np.log(np.maximum(scores, 1e-30)) if within else scores


def busy_ms(engine: Engine, seconds: float) -> float:
    """One image on one thread, by the thread's own clock, which stops while others run."""
    image = np.random.default_rng(0).standard_normal((1, *engine.input_shape), np.float32)

    def turn(calls: int) -> float:
        started = time.thread_time()
        for _ in range(calls):
            engine(image)
        return (time.thread_time() - started) / calls

    engine(image)
    calls = max(1, math.floor(seconds / _TURNS / max(turn(3), 1e-6)))
    return 1e3 * statistics.median(turn(calls) for _ in range(_TURNS))
