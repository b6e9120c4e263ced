"""Measuring a search's candidates, and keeping in goal.json what its choices depend on."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from prunery.compress.build import build_for_run, draft, unshrunk
from prunery.compress.labelled import LabelledImages
from prunery.compress.measure import Measurement, measure
from prunery.compress.on_board import board_figures
from prunery.data.dataset import Data
from prunery.data.split import Split
from prunery.export.board.program import BoardProgram
from prunery.pruning.board_costs import board_costs
from prunery.pruning.costs import Costs, size_costs, time_costs
from prunery.pruning.scope import sparsity_of
from prunery.runs.boards import Board
from prunery.runs.folder import read_versioned, write_versioned
from prunery.runs.report.accuracy import Change, class_table, percent_right, worst_class_drop
from prunery.runs.result import Candidate, Measured
from prunery.train.loop import Trainer
from prunery_runtime.engine.lowering.geometry import FLOAT32, INT16
from prunery_runtime.engine.target import host_targets
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile, write_model
from prunery_runtime.graph.shrink import ignores_input

# For a model in mid-training, which is only drawn.
_QUICK_VALIDATION = 1000


class Measurements:
    """Only the first rank measures, and each thing once: a resumed run reads it back.

    `dense_found` has the answers to compare with. With a `goal`, it also holds the formulas that
    estimate a model's costs. With a `board`, a model's time is the estimate for that board.
    """

    def __init__(
        self,
        trainer: Trainer,
        dense: nn.Module,
        dense_found: np.ndarray,
        quantized: bool,
        goal: str | None,
        board: Board | None = None,
    ) -> None:
        self.trainer, self.goal, self.board = trainer, goal, board
        self.dense_found, self.quantized = dense_found, quantized
        hardware, path = trainer.hardware, trainer.folder.goal
        stored: dict[str, Any] = {}
        if hardware.leads and path.exists():
            stored = read_versioned(path, "costs", "points", cure=" Delete it and run again.")
        elif hardware.leads:
            formulas = self.formulas(unshrunk(dense, self.data).graph) if goal else {}
            stored = {"costs": {n: asdict(each) for n, each in formulas.items()}, "points": {}}
        self.stored = hardware.from_leader(stored)
        self.costs = {name: Costs.from_dict(each) for name, each in self.stored["costs"].items()}
        self.write()

    @property
    def data(self) -> Data:
        return self.trainer.feed.data

    @property
    def goal_costs(self) -> Costs:
        return self.costs[str(self.goal)]

    def masks(self) -> dict[str, Tensor]:
        return {name: weight != 0 for name, weight in self.trainer.weights.items()}

    def cost_kept(self) -> float:
        masks = self.masks()
        return self.goal_costs.of_weights(masks) / self.goal_costs.of_dense(masks)

    def of(self, name: str, settled: bool, facts: Mapping[str, Any] | None = None) -> Candidate:
        """The trainer's model. A `settled` one is built as the run would deliver it, and kept."""
        records, hardware = self.stored["points"], self.trainer.hardware
        if name not in records:
            with torch.random.fork_rng(devices=[]):
                record = self._record(name, settled) if hardware.leads else None
            records[name] = hardware.from_leader(record)
            self.write()
        # An earlier release stored an estimate as the drop.
        return records[name] | {"drop": records[name]["counted_drop"], **(facts or {})}

    def named(self, prefix: str) -> list[Candidate]:
        return [each for name, each in self.stored["points"].items() if name.startswith(prefix)]

    def write(self) -> None:
        if self.trainer.hardware.leads:
            self.trainer.check_folder()
            write_versioned(self.trainer.folder.goal, self.stored)

    def formulas(self, folded: Graph) -> dict[str, Costs]:
        number, layers = INT16 if self.quantized else FLOAT32, self.trainer.weights
        if self.board:
            return board_costs(folded, layers, self.board)
        vector_bytes = next(iter(host_targets().values())).vector_bytes
        speed = time_costs(folded, layers, number, vector_bytes)
        return {"speed": speed, "size": size_costs(layers, number)}

    def _record(self, name: str, settled: bool) -> dict[str, Any]:
        if settled:
            measured = self._keep(name)
        else:
            model = draft(self.trainer.model, self.data, int16=self.quantized)
            measured = self._measure(model, _QUICK_VALIDATION)
        return {
            "name": name,
            "settled": settled,
            **({"cost_kept": self.cost_kept()} if self.goal else {}),
            "sparsity": sparsity_of(self.trainer.weights.values()),
            "counted_drop": measured["drop"],
            **measured,
        }

    def _keep(self, stage: str) -> Measured:
        """Build the file that would be delivered, keep it beside the stage, and measure it."""
        built = build_for_run(self.trainer.model, self.data, int16=self.quantized)
        # A board runs no float32, so one that int16 has refused is sized as if it had not.
        unsized = self.board and built.refusal
        model = draft(self.trainer.model, self.data, int16=True) if unsized else built.model
        measured = self._measure(model, len(self.dense_found))
        if ignores_input(built.float32.graph):
            measured["fault"] = "No path is left from the image to the answer."
        elif built.refusal:
            measured["fault"] = str(built.refusal)
        else:
            write_model(built.model, self.trainer.folder.stage_model(stage))
        return measured

    def _measure(self, model: ModelFile, most_images: int) -> Measured:
        some = self.data.val.spread(most_images)
        val = self.data.val.select(some)
        if self.board:
            measured = measure(model, LabelledImages.of_run(self.data), [val], seconds=0)
            costs = self.board_costs_of(model)
        else:
            measured, latency_ms = self._timed(model, val)
            costs = {"latency_ms": latency_ms}
        labels, (found,) = val.labels.numpy(), measured.predictions
        table = class_table(self.data.classes, labels, found, self.dense_found[some.numpy()])
        change = Change.of(table)
        figures = Measured(
            file_bytes=measured.file_bytes,
            latency_ms=costs.pop("latency_ms"),
            val_accuracy=percent_right(labels, found),
            drop=change.drop,
            drop_error=change.error,
            class_drop=worst_class_drop(table),
        )
        return cast(Measured, {**figures, **costs})

    def board_costs_of(self, model: ModelFile) -> dict[str, float]:
        assert self.board
        figures = board_figures(BoardProgram(model), self.board)
        sizes = {"ram_bytes": figures["ram_bytes"], "flash_bytes": figures["flash_bytes"]}
        return {"latency_ms": figures["board_ms"], **sizes}

    def _timed(self, model: ModelFile, val: Split) -> tuple[Measurement, float]:
        measured = measure(model, LabelledImages.of_run(self.data), [val])
        return measured, measured.latency_ms
