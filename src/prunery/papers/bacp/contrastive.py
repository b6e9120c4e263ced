"""Backbone contrastive pruning."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from prunery.papers.bacp.ce_only import CrossEntropyOnly
from prunery.runs.settings.run import unless
from prunery.runs.settings.schema import setting
from prunery_runtime.errors import PruneryError

if TYPE_CHECKING:
    from prunery.objectives import Objective
    from prunery.train.phase import Phase
    from prunery.train.recipes.context import Context


_anchor = partial(setting, 0.25, within="[0, inf)", essential=True)


@dataclass(frozen=True)
class Bacp(CrossEntropyOnly):
    name = "bacp"
    about = "contrastive pruning against the ImageNet model, the dense one and snapshots"
    control = CrossEntropyOnly

    pretrained_loss_weight: float = _anchor("weight of the ImageNet anchor")
    finetuned_loss_weight: float = _anchor("weight of the dense anchor")
    snapshot_loss_weight: float = _anchor("weight of the snapshots")
    ce_loss_weight: float = setting(0.25, "weight of cross-entropy", "[0, inf)")
    temperature: float = setting(0.15, "temperature of the contrastive loss", "(0, inf)")
    head: Literal["trained", "frozen", "absent"] = setting("trained", "the student's head")
    head_width: int = setting(128, "width of an embedding", "[1, 65536]")
    snapshots: int = setting(2, "how many snapshots", "[0, 100]")
    snapshot_schedule: Literal["early", "even"] = setting(
        "early", "after the first epochs, or spread evenly"
    )

    def loss_weights(self) -> dict[str, float]:
        """Those above 0, renormalised to sum to 1."""
        given = {
            "pretrained": self.pretrained_loss_weight,
            "finetuned": self.finetuned_loss_weight,
            "snapshot": self.snapshot_loss_weight,
            "cross_entropy": self.ce_loss_weight,
        }
        return {name: weight / sum(given.values()) for name, weight in given.items() if weight}

    @property
    def anchored(self) -> bool:
        return set(self.loss_weights()) != {"cross_entropy"}

    def snapshot_epochs(self, epochs: int) -> list[int]:
        numbers = range(1, self.snapshots + 1)
        if self.snapshot_schedule == "early":
            return list(numbers)
        return [max(1, round(epochs * number / (self.snapshots + 1))) for number in numbers]

    def check(self) -> None:
        super().check()
        if set(self.loss_weights()) <= {"snapshot"}:
            raise PruneryError("Give a weight above 0 to cross-entropy or to a fixed anchor.")
        if self.pretrained_loss_weight and not self.pretrained:
            raise PruneryError(
                "BaCP's pretrained anchor needs ImageNet weights. Give --pretrained or "
                "--pretrained-weights FILE, or run without it: --pretrained-loss-weight 0."
            )

    def unused(self) -> dict[str, str]:
        snapshots = "snapshots", "snapshot_schedule"
        return (
            super().unused()
            | unless(self.snapshot_loss_weight, "with --snapshot-loss-weight 0", *snapshots)
            | unless(self.head != "absent", "with --head absent", "head_width")
            | unless(self.anchored, "without an anchor", "temperature", "head", "head_width")
        )

    def pruning_phase(self, context: Context, epochs: int) -> Phase:
        phase = super().pruning_phase(context, epochs)
        if not self.anchored:
            return phase
        views = replace(phase.augmentation, simclr_views=2)
        objective = partial(self._contrastive, context, epochs)
        return replace(phase, augmentation=views, objective=objective)

    def _contrastive(self, context: Context, epochs: int) -> Objective:
        from prunery.objectives import Contrastive

        weights = self.loss_weights()
        networks = {"pretrained": context.pretrained, "finetuned": context.dense}
        return Contrastive(
            context.model,
            context.feed.example(),
            {name: net for name, net in networks.items() if name in weights and net is not None},
            weights,
            snapshot_epochs=self.snapshot_epochs(epochs),
            temperature=self.temperature,
            head=self.head,
            head_width=self.head_width,
        )
