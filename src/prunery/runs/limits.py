"""The limits that a search, and then the delivered file, is held to."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from prunery.runs.boards import ANY_BOARD, BOARDS, Board

# The setting that limits each goal, and the figure of a measured model that it limits.
COST_SETTINGS = {"speed": "max_ms", "size": "max_size", "ram": "max_ram", "flash": "max_flash"}
_COST_FIGURES = {
    "speed": "latency_ms",
    "size": "file_bytes",
    "ram": "ram_bytes",
    "flash": "flash_bytes",
}

Figures = Mapping[str, Any]


def cost_of(model: Figures, goal: str) -> float:
    return model[_COST_FIGURES[goal]]


def cost_text(goal: str, amount: float) -> str:
    """Fine enough to tell a model that is just over a limit from the limit."""
    return f"{float(f'{amount:.4g}'):g} ms" if goal == "speed" else f"{amount:,.0f} bytes"


class Limits(NamedTuple):
    """Each is named as its setting. Drops are counted in points, with no allowance for noise.

    For a board, a model's time is the estimate for that board.
    """

    max_drop: float | None = None
    max_class_drop: float | None = None
    max_ms: float | None = None
    max_size: int | None = None
    min_accuracy: float | None = None
    max_ram: int | None = None
    max_flash: int | None = None
    board: str | None = None

    @classmethod
    def of(cls, values: Figures) -> Self:
        """A named board sets the limits on RAM and flash that are not given."""
        given = cls._make(map(values.get, cls._fields))
        board = given.target or ANY_BOARD
        ram, flash = given.max_ram or board.ram, given.max_flash or board.flash
        return given._replace(max_ram=ram, max_flash=flash)

    def after(self, earlier: Self) -> Self:
        """Any limit replaces all of an earlier run's, but its board stays unless one is named."""
        if not any(self):
            return earlier
        if self.board:
            return self
        ram, flash = self.max_ram or earlier.max_ram, self.max_flash or earlier.max_flash
        return self._replace(board=earlier.board, max_ram=ram, max_flash=flash)

    @property
    def target(self) -> Board | None:
        if self.board:
            return BOARDS[self.board]
        return ANY_BOARD if self.max_ram or self.max_flash else None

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
        """Its worst cost over that cost's limit. Above 1, it does not fit."""
        return max((cost_of(model, goal) / most for goal, most in self.on_cost.items()), default=0)

    def allow_loss(self, model: Figures) -> bool:
        return self.points_over(model) <= 1e-9

    def allow(self, model: Figures) -> bool:
        return "fault" not in model and self.allow_loss(model) and self.cost_ratio(model) <= 1
