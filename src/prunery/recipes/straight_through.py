"""The default recipe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from prunery.recipes.one_cycle import OneCycle
from prunery.recipes.recipe import Unstructured
from prunery.settings.schema import setting

if TYPE_CHECKING:
    from prunery.pruning import Pruner
    from prunery.recipes.context import Context


@dataclass(frozen=True)
class StraightThrough(OneCycle, Unstructured):
    name = "straight-through"
    about = "removes single weights, which may come back"

    filter_clip: float = setting(
        0.1, "a filter's longest gradient, over its length; 0 for any", "[0, inf)"
    )
    idle_first: bool = setting(True, "first remove weights that get no gradient")

    def pruner(self, context: Context, steps: int) -> Pruner:
        from prunery.pruning import StraightThroughPruner

        return StraightThroughPruner(
            context.model,
            self.schedule(self.amount, steps),
            exclude=self.exclude,
            floor=self.layer_floor,
            filter_clip=self.filter_clip,
            idle_first=self.idle_first,
        )
