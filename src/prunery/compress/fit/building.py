"""Making `fit`'s candidates: the baseline, a tuned net, a cut, and its recovery."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from prunery.compress.fit.clock import Clock
from prunery.compress.fit.measurements import AgainstBaseline
from prunery.compress.fit.photos import Photos
from prunery.compress.fit.starts import BASELINE, NETS, Start
from prunery.compress.search.loop import Proposal
from prunery.importers.capture.capture import capture
from prunery.importers.models.build import build_model
from prunery.importers.models.weights import State, read_state, restore_state, state_copy
from prunery.objectives import CrossEntropy
from prunery.objectives.imitation import Imitation
from prunery.pruning import Pruner
from prunery.pruning.by_cost import CostBudget, CostLimit
from prunery.pruning.costs import Costs
from prunery.pruning.weight_masks import FixedMaskPruner
from prunery.pruning.worth import Worth
from prunery.runs.result import Candidate
from prunery.train.linear_probe import fit_classifier
from prunery.train.phase import Optimisation, Phase
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.refitting import Refitter
from prunery.train.warm_start import adopt_statistics
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.graph import Graph

BASELINE_STAGE = "baseline-int16"
_SMOOTHING, _IMAGES = 0.1, 256
_PLAIN = Optimisation(1e-3, 0.02, "adamw", schedule="cosine", warmup=0.15)
_TUNING = Optimisation(4e-4, 0.02, "adamw", schedule="cosine", warmup=0.15, by_size=True)
_RECOVERY = Optimisation(1.5e-3, 1e-4, "adamw", schedule="cosine", warmup=0.1, by_size=True)
# How long a step of recovery takes, with its teacher, against one of tuning.
RECOVERY_STEP = 1.4


def start_of(candidate: Mapping[str, Any]) -> Start:
    return Start(candidate["arch"], candidate["side"])


class Builder:
    """Gives the trainer each candidate's net in turn. `backbones` has the weights to start from."""

    def __init__(
        self,
        photos: Photos,
        backbones: dict[str, State],
        measurements: AgainstBaseline,
        clock: Clock,
    ) -> None:
        self.photos, self.backbones, self.clock = photos, backbones, clock
        self.measurements, self.trainer = measurements, measurements.trainer
        self.records: dict[str, Candidate] = measurements.stored["points"]
        # The weights of cuts that were only tried.
        self.probes: dict[str, State] = {}
        self._graphs: dict[Start, tuple[Graph, dict[str, Costs]]] = {}

    def build(self, proposal: Proposal) -> Candidate:
        name, trainer = proposal.name, self.trainer
        if name in self.records:
            trainer.stage_order.setdefault(name, len(trainer.stage_order))
            return self.records[name]
        start, began = start_of(proposal.facts), time.monotonic()
        self.enter(start, proposal.start)
        if proposal.cut:
            proposal.cut()
            self.probes[name] = state_copy(trainer.model)
        if proposal.phases:
            self._train(name, start, *proposal.phases())
            began = time.monotonic()
        if name == BASELINE_STAGE:
            self.measurements.adopt_baseline()
        self.measurements.notes["seconds"] = self.clock.spent
        candidate = self.measurements.candidate(name, not proposal.probe, {**proposal.facts})
        self.clock.note_chore("cut" if proposal.cut else "measure", start, time.monotonic() - began)
        return candidate

    def enter(self, start: Start, name: str | None = None) -> nn.Module:
        """Give the trainer the net, as that candidate has it, or else with a new classifier."""
        feed = self.photos.feed(start.side, taught=start != BASELINE)
        self.trainer.turn_to(self.net(start, name), feed)
        return self.trainer.model

    def net(self, start: Start, name: str | None) -> nn.Module:
        backbone = None if name else self.backbones[start.arch]
        shape = (3, start.side, start.side)
        model = build_model(start.arch, len(self.photos.data.classes), shape, pretrained=backbone)
        if name:
            weights = self.trainer.folder.stage_weights(name)
            restore_state(model, self.probes.get(name) or read_state(weights))
        return model.to(self.trainer.hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def lineage(self, name: str) -> list[str]:
        """The stages that led to it, the first first."""
        parent = self.records[name]["parent"]
        return [*(self.lineage(parent) if parent else ()), name]

    def plain(self, epochs: int) -> list[Phase]:
        """As anyone would fine-tune it."""
        for parameter in self.trainer.model.get_submodule("classifier").parameters():
            nn.init.zeros_(parameter)
        objective = partial(CrossEntropy, label_smoothing=_SMOOTHING)
        images = self.photos.augmentation(BASELINE.side)
        return [Phase("baseline", epochs, _PLAIN, images, objective, lambda _: Pruner())]

    def tuning(self, start: Start, epochs: int, seconds: float) -> list[Phase]:
        model = self._with_frozen_stages(start)
        feed, images = self.trainer.feed, self.photos.augmentation(start.side)
        adopt_statistics(model, feed.views(images, _IMAGES))
        fit_classifier(model, feed)
        objective = partial(CrossEntropy, label_smoothing=_SMOOTHING)
        return [
            Phase("tune", epochs, _TUNING, images, objective, lambda _: Pruner(), seconds=seconds)
        ]

    def recovery(self, start: Start, teacher: str, epochs: int, seconds: float) -> list[Phase]:
        model = self._with_frozen_stages(start)
        objective = partial(Imitation, self.net(start, teacher).eval(), _SMOOTHING)
        images, pruner = self.photos.augmentation(start.side), FixedMaskPruner(model)
        return [
            Phase(
                "recover", epochs, _RECOVERY, images, objective, lambda _: pruner, seconds=seconds
            )
        ]

    def cut(self, start: Start, kept: Mapping[str, float]) -> None:
        """To these shares of what the formulas give for the model now, by goal."""
        model, feed, weights = self.trainer.model, self.trainer.feed, self.trainer.weights
        if start not in self._graphs:
            graph = capture(model.eval(), feed.example())
            self._graphs[start] = graph, self.measurements.formulas(fold(graph))
        graph, costs = self._graphs[start]
        masks = self.measurements.masks()
        limits = [
            CostLimit(costs[goal], kept[goal] * costs[goal].of_weights(masks)) for goal in kept
        ]
        tightest = min(limits, key=lambda limit: limit.room / limit.costs.of_dense(masks))
        removed = 1 - tightest.room / tightest.costs.of_dense(masks)
        budget = CostBudget(tightest.costs, limits, removed, floor=0)
        refitter = Refitter(Context(model, feed, model), (), self.photos.augmentation(start.side))
        refitter.cut(budget, removed, Worth(graph, weights, limits))

    def _with_frozen_stages(self, start: Start) -> nn.Module:
        model: Any = self.trainer.model
        for part in model.conv_stem, model.bn1, model.blocks[: NETS[start.arch].frozen_stages]:
            part.requires_grad_(False)
        return model

    def _train(self, name: str, start: Start, phase: Phase) -> None:
        trainer = self.trainer
        # A stage that was stopped before it was measured had another plan.
        trainer.folder.stage_weights(name).unlink(missing_ok=True)
        trainer.run_stage(name, [phase])
        seconds = trainer.history[-1]["seconds"] / trainer.feed.steps_per_epoch
        self.clock.note_steps(start, seconds / (RECOVERY_STEP if phase.name == "recover" else 1))
