"""What both kinds of budget do: train to a cost, and say where that has led."""

from collections.abc import Sequence
from dataclasses import dataclass

from prunery.compress.search.meter import Meter
from prunery.importers.models.weights import write_state
from prunery.pruning.by_cost import CostPruner, Gauge
from prunery.pruning.cost_budget import CostBudget, Limit
from prunery.runs.report.summary import ms_text, size_text
from prunery.runs.result import Point
from prunery.terminal import say
from prunery.train.loop import Trainer
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.straight_through import StraightThrough

_FITS = {None: "", True: ": within the budget", False: ": over the budget"}


@dataclass(frozen=True)
class Course:
    settings: StraightThrough
    trainer: Trainer
    context: Context
    meter: Meter

    def pruner(
        self, steps: int, removed: float, limits: Sequence[Limit], gauge: Gauge | None = None
    ) -> CostPruner:
        """With no `limits`, `removed` counts weights."""
        settings, costs = self.settings, self.meter.goal
        return CostPruner(
            self.context.model,
            settings.schedule(removed, steps),
            costs,
            settings.cost_exponent,
            limits,
            gauge,
            budget=CostBudget(costs, limits, removed, settings.layer_floor) if limits else None,
            **settings.pruner_options(),
        )

    def train(
        self,
        stage: str,
        phase: str,
        epochs: int,
        removed: float,
        limits: Sequence[Limit],
        gauge: Gauge | None = None,
        rate_share: float = 1.0,
    ) -> None:
        def pruner(steps: int) -> CostPruner:
            return self.pruner(steps, removed, limits, gauge)

        rate = self.settings.rate(1 - removed, rate_share)
        self.trainer.run_stage(
            stage, [self.settings.phase(phase, self.context, epochs, rate, pruner)]
        )

    def cut(self, limits: Sequence[Limit], stage: str | None = None) -> None:
        """Zero the weights that the limits have no room for, and leave the others as they are."""
        pruner = self.pruner(1, 0.0, limits)
        scores = {name: w.abs() / pruner.handicap(name) for name, w in pruner.dense.items()}
        masks = pruner.budget.masks(scores, 0)
        for weight, mask in zip(pruner.weights.values(), masks, strict=True):
            weight.detach().mul_(mask)
        if stage and self.trainer.hardware.leads:
            write_state(self.trainer.model, self.trainer.folder.stage_weights(stage))

    def announce(self, point: Point) -> None:
        if self.trainer.hardware.leads:
            worst = ""
            if self.settings.max_class_drop is not None:
                worst = f", {0 - point['class_drop']:+.1f} in the worst class"
            say(
                f"{point['name']}: {ms_text(point['latency_ms'])}, "
                f"{size_text(point['file_bytes'])}, "
                f"{0 - point['drop']:+.1f} points (standard error {point['drop_error']:.1f}){worst}"
                + (f". {point['fault']}" if "fault" in point else _FITS[point.get("fits")])
            )
