"""Measuring the models that a run passes, and keeping what its course depends on in goal.json."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from prunery.compress.deliverable import Candidates, folded
from prunery.compress.labelled import batches
from prunery.compress.quantization.calibrate import calibrate
from prunery.compress.quantization.int16 import to_int16
from prunery.pruning.costs import Costs, size_costs, time_costs
from prunery.pruning.scope import sparsity_of
from prunery.runs.folder import read_versioned, write_versioned
from prunery.runs.result import Point
from prunery.train.loop import Trainer
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.straight_through import StraightThrough
from prunery_runtime.engine.lowering.geometry import FLOAT32, INT16
from prunery_runtime.engine.target import host_targets
from prunery_runtime.graph.model_file import ModelFile

# For a model in mid-training, which is only drawn.
_QUICK_CALIBRATION, _QUICK_VALIDATION = 16, 1000


class Meter:
    """Only the first rank measures, and each thing once: a resumed run reads it back."""

    def __init__(self, settings: StraightThrough, trainer: Trainer, context: Context) -> None:
        self.trainer, self.data = trainer, context.feed.data
        dense_found = context.feed.predict(context.dense, self.data.val).numpy()
        self.candidates = Candidates(trainer, dense_found, settings.quantize == "int16")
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
        # An earlier release stored an estimate as the drop.
        return points[name] | {"drop": points[name]["counted_drop"]}

    def recorded(self, prefix: str) -> list[Point]:
        return [each for name, each in self.stored["points"].items() if name.startswith(prefix)]

    def _write(self) -> None:
        if self.trainer.hardware.leads:
            self.trainer.check_folder()
            write_versioned(self.trainer.folder.goal, self.stored)

    def _formulas(self, dense: nn.Module) -> dict[str, object]:
        graph, layers = folded(dense, self.data), self.trainer.weights
        number = INT16 if self.candidates.quantized else FLOAT32
        vector_bytes = next(iter(host_targets().values())).vector_bytes
        return {
            "speed": asdict(time_costs(graph, layers, number, vector_bytes)),
            "size": asdict(size_costs(layers, number)),
        }

    def _quickly_built(self) -> ModelFile:
        model, data = self.candidates.in_float32(), self.data
        if not self.candidates.quantized:
            return model
        few = batches(data.train.divide(_QUICK_CALIBRATION)[0], data.shape, data.preprocess)
        return to_int16(model, calibrate(model.graph, few))

    def _measure(self, name: str, settled: bool) -> Point:
        if settled:
            measured = self.candidates.keep(name)
        else:
            measured = self.candidates.measure(self._quickly_built(), _QUICK_VALIDATION)
        return {
            "name": name,
            "settled": settled,
            "cost_kept": self.cost_kept(),
            "sparsity": sparsity_of(self.trainer.weights.values()),
            "counted_drop": measured["drop"],
            **measured,
        }
