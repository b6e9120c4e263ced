"""The limits that a search, and then the delivered file, is held to."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

# The setting that limits each goal, and the figure of a measured model that it limits.
COST_SETTINGS = {"speed": "max_ms", "size": "max_size"}
_COST_FIGURES = {"speed": "latency_ms", "size": "file_bytes"}

Figures = Mapping[str, Any]


def cost_of(model: Figures, goal: str) -> float:
    return model[_COST_FIGURES[goal]]


def cost_text(goal: str, amount: float) -> str:
    """Fine enough to tell a model that is just over a limit from the limit."""
    return f"{float(f'{amount:.4g}'):g} ms" if goal == "speed" else f"{amount:,.0f} bytes"


class Limits(NamedTuple):
    """Each is named as its setting. Drops are counted in points, with no allowance for noise."""

    max_drop: float | None = None
    max_class_drop: float | None = None
    max_ms: float | None = None
    max_size: int | None = None
    min_accuracy: float | None = None

    @classmethod
    def of(cls, values: Figures) -> Self:
        return cls._make(map(values.get, cls._fields))

    @property
    def on_accuracy(self) -> dict[str, float]:
        """Those that are set, by setting."""
        both = {"max_drop": self.max_drop, "max_class_drop": self.max_class_drop}
        return {name: most for name, most in both.items() if most is not None}

    @property
    def bound_accuracy(self) -> bool:
        """Then a search looks for the cheapest model, and otherwise for the most accurate."""
        return bool(self.on_accuracy or self.min_accuracy)

    @property
    def on_cost(self) -> dict[str, float]:
        """Those that are set, by goal."""
        both = {goal: getattr(self, name) for goal, name in COST_SETTINGS.items()}
        return {goal: most for goal, most in both.items() if most is not None}

    def points_over(self, model: Figures) -> float:
        """By how much its `drop` or `class_drop` is over the limit, or its accuracy under."""
        over = (model[name.removeprefix("max_")] - most for name, most in self.on_accuracy.items())
        short = self.min_accuracy - model["val_accuracy"] if self.min_accuracy else -math.inf
        return max([short, *over])

    def cost_ratio(self, model: Figures) -> float:
        """Its latency or size over the limit, whichever is worse. Above 1, it does not fit."""
        return max((cost_of(model, goal) / most for goal, most in self.on_cost.items()), default=0)

    def allow_loss(self, model: Figures) -> bool:
        return self.points_over(model) <= 1e-9

    def allow(self, model: Figures) -> bool:
        return "fault" not in model and self.allow_loss(model) and self.cost_ratio(model) <= 1
