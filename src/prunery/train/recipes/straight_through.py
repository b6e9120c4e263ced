"""The default recipe."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from prunery.runs.boards import BoardName
from prunery.runs.limits import COST_SETTINGS
from prunery.runs.settings.run import unless
from prunery.runs.settings.schema import BYTES, flag, setting
from prunery.train.recipes.one_cycle import OneCycle
from prunery.train.recipes.recipe import Context, Unstructured
from prunery_runtime.errors import PruneryError

if TYPE_CHECKING:
    from prunery.pruning import Pruner
    from prunery.train.phase import Phase
    from prunery.train.recipes.refitting import Refitter

# A two-epoch run takes the full rate once it keeps this little, and never less than this share.
_KEPT_AT_FULL_RATE, _LEAST_SHARE_OF_RATE = 0.02, 0.05
_KEPT_AT_FULL_ADAMW_RATE = 0.15
# Of --epochs. With the measuring, a descent takes less than twice a single run.
DESCENT_EPOCHS = 1.75
# With fewer, a loss has a standard error of about the point that a descent is to resolve.
_VAL_FOR_A_DESCENT = 1000


@dataclass(frozen=True)
class StraightThrough(OneCycle, Unstructured):
    name = "straight-through"
    about = "removes single weights, which may come back"

    goal: Literal["speed", "size"] | None = setting(
        None, "what to prune for, in int16; alone, it means --max-drop 1", essential=True
    )
    max_ms: float | None = setting(
        None, "milliseconds for an image, here or on the board", "(0, inf)", essential=True
    )
    max_size: int | None = setting(None, "largest model file, such as 100KB", BYTES, essential=True)
    board: BoardName | None = setting(None, "a microcontroller to fit", essential=True)
    max_ram: int | None = setting(None, "a board's RAM for the model", BYTES, essential=True)
    max_flash: int | None = setting(None, "a board's flash for the model", BYTES, essential=True)
    cost_exponent: float = setting(0.25, "a weight's score is |w| / cost to this power", "[0, 1]")
    quantize: Literal["none", "int16"] = setting(
        None, "quantise the model file (default: by --for)"
    )
    filter_clip: float = setting(
        0.1, "a filter's longest gradient, over its length; 0 for any", "[0, inf)"
    )
    idle_first: bool = setting(True, "first remove weights that get no gradient")
    refit: bool = setting(True, "with AdamW and a trained start, re-fit the layers after each cut")

    @property
    def _limit(self) -> str | None:
        return next((n for n in COST_SETTINGS.values() if getattr(self, n) is not None), None)

    @property
    def limited(self) -> bool:
        """Then the run gives the most accurate model that fits."""
        only_a_board = self.board and self.sparsity is None and not self.searches
        return bool(self._limit or only_a_board)

    @property
    def _has_a_goal(self) -> bool:
        return bool(self.goal or self.board or self.limited or self._descends)

    @property
    def _descends(self) -> bool:
        aimed = self.goal is not None or self.searches
        return aimed and not self.limited and self.sparsity is None

    @property
    def val_wanted(self) -> int:
        # A model that arrives trained may have seen all but the usual tenth.
        return _VAL_FOR_A_DESCENT if self._descends and not self.starts_trained else 0

    def length(self) -> tuple[int, int]:
        if not self._has_a_goal:
            return super().length()
        return self.epochs or (8 if self._descends else 20), self.batch_size or self.usual_batch(64)

    def defaults(self) -> dict[str, Any]:
        values: dict[str, Any] = super().defaults() | {"quantize": "none"}
        if self._has_a_goal:
            values.pop("sparsity", None)
            values["quantize"] = "int16"
            values["goal"] = "size" if self.limited and self.max_ms is None else "speed"
        if self._descends:
            # A dense model with less training would flatter the pruned one.
            values["dense_epochs"] = math.floor(DESCENT_EPOCHS * values["dense_epochs"])
            values |= {} if self.searches else {"max_drop": 1.0}
        # Where the run itself finds the sparsity, the rate follows it.
        sparsity = values.get("sparsity") if self.sparsity is None else self.sparsity
        return values | {
            "lr": None if sparsity is None else self._rate_to_keep(1 - float(sparsity))
        }

    def _rate_to_keep(self, kept: float) -> float:
        """A high rate rebuilds a model that pruning has wrecked, and wrecks one that it has
        hardly touched. More epochs repair more."""
        if self.optimizers()[1] == "adamw":
            share = _KEPT_AT_FULL_ADAMW_RATE / kept
        else:
            share = _KEPT_AT_FULL_RATE / kept * math.sqrt(self.length()[0] / 2)
            # A goal takes more from the early layers, on which all the others depend.
            share *= 2 if self.goal else 1
        return float(f"{self.full_rate * min(1.0, max(_LEAST_SHARE_OF_RATE, share)):.3g}")

    def rate(self, kept: float, share: float = 1.0) -> float:
        """A given rate, or else that `share` of the default one."""
        return self.lr or share * self._rate_to_keep(kept)

    def check(self) -> None:
        super().check()
        others = [
            n for n in ("sparsity", "max_drop", "max_class_drop") if getattr(self, n) is not None
        ]
        if self.quantize == "none" and (self.board or self.max_ram or self.max_flash):
            raise PruneryError("A board runs only int16 models. Leave out --quantize none.")
        if self._limit and others:
            limit = flag(self._limit)
            raise PruneryError(
                f"Give {limit} or {flag(others[0])}, not both: {limit} gives the most accurate "
                "model that fits, and the report says what it lost."
            )

    def unused(self) -> dict[str, str]:
        return (
            super().unused()
            | unless(self.goal, "without --for", "cost_exponent")
            | unless(self._may_refit, "unless a trained start is pruned with AdamW", "refit")
        )

    @property
    def _may_refit(self) -> bool:
        return self.starts_learnt and self.optimizer == "adamw"

    def refitter(self, context: Context) -> Refitter | None:
        """None where the straight-through pruner does the work."""
        from prunery.train.recipes.refitting import Refitter

        # A re-fit keeps the model's answers, so they must be worth keeping.
        if not (self.refit and self._may_refit) or context.dense_at_chance:
            return None
        refitter = Refitter(context, self.exclude, self.augmentation(self.augment))
        return refitter if refitter.takes_model() else None

    def phases(self, context: Context) -> list[Phase]:
        rate, pruner = self.rate(1 - self.amount), partial(self.pruner, context)
        return [self.phase("prune", context, self.epochs, rate, pruner)]

    def pruner_options(self) -> dict[str, Any]:
        return {
            "exclude": self.exclude,
            "floor": self.layer_floor,
            "filter_clip": self.filter_clip,
            "idle_first": self.idle_first,
            "by_layer": self.optimizer == "adamw",
        }

    def pruner(self, context: Context, steps: int) -> Pruner:
        from prunery.pruning import StraightThroughPruner
        from prunery.pruning.refit_pruner import RefitPruner

        schedule = self.schedule(self.amount, steps)
        if refitter := self.refitter(context):
            return RefitPruner(
                context.model, schedule, refitter.cut, exclude=self.exclude, floor=self.layer_floor
            )
        return StraightThroughPruner(context.model, schedule, **self.pruner_options())
