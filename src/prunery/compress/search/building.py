"""Making a search's candidates from one dense model, and the two ways to lower their cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from torch import nn

from prunery.compress.search.loop import Proposal
from prunery.compress.search.measurements import Measurements
from prunery.importers.capture.capture import capture
from prunery.importers.models.weights import restore_state, write_state
from prunery.pruning import Pruner
from prunery.pruning.by_cost import CostBudget, CostLimit, CostPruner, OnStop
from prunery.pruning.refit import Ranking
from prunery.pruning.refit_pruner import RefitPruner
from prunery.pruning.worth import Worth
from prunery.runs.result import Candidate
from prunery.train.phase import Phase
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.refitting import Refitter
from prunery.train.recipes.straight_through import StraightThrough


class Builder:
    """Turns the trainer's model into each candidate in turn."""

    def __init__(self, dense: nn.Module, measurements: Measurements) -> None:
        self.dense, self.measurements, self.trainer = dense, measurements, measurements.trainer
        # By candidate: the stages that led to it, of which the last holds its weights.
        self.stages: dict[str | None, list[str]] = {None: []}

    def build(self, proposal: Proposal) -> Candidate:
        trainer, name = self.trainer, proposal.name
        self.stages[name] = stages = self.load(proposal.start)
        if proposal.phases:
            trainer.run_stage(name, proposal.phases())
            stages.append(name)
        elif proposal.cut:
            proposal.cut()
            if not proposal.probe:
                if trainer.hardware.leads:
                    write_state(trainer.model, trainer.folder.stage_weights(name))
                stages.append(name)
        return self.measurements.of(name, not proposal.probe, proposal.facts)

    def load(self, name: str | None) -> list[str]:
        """Go back to a candidate, or else to the dense model. Gives the stages that led to it."""
        if stages := self.stages[name]:
            self.trainer.run_stage(stages[-1], [])
        else:
            restore_state(self.trainer.model, self.dense.state_dict())
        return list(stages)


@dataclass(frozen=True)
class CostSteps:
    settings: StraightThrough
    context: Context
    measurements: Measurements

    def phases(
        self,
        name: str,
        epochs: int,
        removed: float,
        limits: Sequence[CostLimit],
        on_stop: OnStop | None = None,
        rate_share: float = 1.0,
    ) -> list[Phase]:
        """With no `limits`, `removed` counts weights."""

        def pruner(steps: int) -> Pruner:
            if not self._refitter:
                return self._pruner(steps, removed, limits, on_stop)
            return RefitPruner(
                self.context.model,
                self.settings.schedule(removed, steps),
                partial(self._refitter.cut, ranking=self._ranking(self._refitter, limits)),
                exclude=self.settings.exclude,
                floor=self.settings.layer_floor,
                budget=self._budget(removed, limits) if limits else None,
                limits=limits,
                on_stop=on_stop,
            )

        rate = self.settings.rate(1 - removed, rate_share)
        return [self.settings.phase(name, self.context, epochs, rate, pruner)]

    def trim(self, removed: float, limits: Sequence[CostLimit]) -> None:
        """The best cut to the limits that needs no training. They remove about `removed`."""
        if refitter := self._refitter:
            refitter.cut(self._budget(removed, limits), removed, self._ranking(refitter, limits))
        else:
            self.cut(limits)

    def cut(self, limits: Sequence[CostLimit]) -> None:
        """Zero the weights that the limits have no room for, and leave the others as they are."""
        pruner = self._pruner(1, 0.0, limits)
        scores = {name: pruner.sizes(name) / pruner.handicap(name) for name in pruner.dense}
        masks = pruner.budget.masks(scores, 0)
        for weight, mask in zip(pruner.weights.values(), masks, strict=True):
            weight.detach().mul_(mask)

    @cached_property
    def _refitter(self) -> Refitter | None:
        return self.settings.refitter(self.context)

    def _ranking(self, refitter: Refitter, limits: Sequence[CostLimit]) -> Ranking:
        if limits:
            graph = capture(self.context.dense, self.context.feed.example())
            return Worth(graph, refitter.weights, limits)
        # A harm goes with the square of a weight.
        costs, power = self.measurements.goal_costs, 2 * self.settings.cost_exponent
        return lambda harms, masks: {
            name: harm / costs.shared(name, masks[name]) ** power for name, harm in harms.items()
        }

    def _budget(self, removed: float, limits: Sequence[CostLimit]) -> CostBudget:
        return CostBudget(self.measurements.goal_costs, limits, removed, self.settings.layer_floor)

    def _pruner(
        self, steps: int, removed: float, limits: Sequence[CostLimit], on_stop: OnStop | None = None
    ) -> CostPruner:
        settings, costs = self.settings, self.measurements.goal_costs
        return CostPruner(
            self.context.model,
            settings.schedule(removed, steps),
            costs,
            settings.cost_exponent,
            limits,
            on_stop,
            budget=self._budget(removed, limits) if limits else None,
            **settings.pruner_options(),
        )
