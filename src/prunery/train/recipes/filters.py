"""The recipe that removes whole channels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prunery.runs.settings.schema import setting
from prunery.train.recipes.one_cycle import OneCycle
from prunery.train.recipes.recipe import Context
from prunery_runtime.errors import PruneryError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from prunery.pruning import Pruner
    from prunery.pruning.filters import FilterChoice
    from prunery.runs.result import JobFacts


@dataclass(frozen=True)
class Filters(OneCycle):
    name = "filters"
    about = "removes whole channels, for an ordinary narrower network"
    amount_name = "keep"
    removes_filters = True

    keep: float | None = setting(
        None, "with --recipe filters, the fraction kept (default: 0.5)", "(0, 1]"
    )
    round_to: int = setting(8, "widths are rounded to a multiple of this", "[1, inf)")

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | ({} if self.searches else {"keep": 0.5})

    def search_amounts(self, weights: Mapping[str, Tensor]) -> list[float]:
        return [0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.4, 0.35, 0.3, 0.25, 0.2, 0.1]

    def check_start(self, model: nn.Module, example: Tensor) -> None:
        halved = self._choose(model, example, 0.5)
        if not halved.masks:
            reasons = "; ".join(f"{n}: {why}" for n, why in list(halved.left_whole.items())[:5])
            raise PruneryError(f"No filter of this model can be removed safely. {reasons}.")

    def pruner(self, context: Context, steps: int) -> Pruner:
        from prunery.pruning import GradualFilterPruner

        choice = self._choose(context.dense, context.feed.example(), self.amount)
        return GradualFilterPruner(context.model, choice, self.schedule(1 - self.amount, steps))

    def facts(self, context: Context) -> JobFacts:
        choice = self._choose(context.dense, context.feed.example(), self.amount)
        asked, achieved, whole = choice.asked, choice.achieved, choice.left_whole
        return {"filters": {"asked": asked, "achieved": achieved, "left_whole": whole}}

    def _choose(self, model: nn.Module, example: Tensor, keep: float) -> FilterChoice:
        from prunery.pruning.filters import choose_filters

        return choose_filters(model, example, keep, round_to=self.round_to, exclude=self.exclude)
