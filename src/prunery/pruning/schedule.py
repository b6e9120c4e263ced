"""When masks change, and to what sparsity."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

LEAST_UPDATES = 35


@dataclass(frozen=True)
class Schedule(ABC):
    """Sparsity reaches its target at step T, which is `ramp_end` of the `steps`."""

    sparsity: float
    steps: int
    ramp_end: float = 0.8
    interval: int = 100

    @property
    def ramp_steps(self) -> int:
        return max(1, round(self.steps * self.ramp_end))

    def sparsity_at(self, step: int, start: float = 0.0) -> float:
        if step >= self.ramp_steps:
            return self.sparsity
        return self._on_ramp(1 - step / self.ramp_steps, start)

    def is_update(self, step: int) -> bool:
        """A short run gets a shorter interval, and the ramp's last step is always an update."""
        interval = max(1, min(self.interval, round(self.ramp_steps / LEAST_UPDATES)))
        return step % interval == 0 or step == self.ramp_steps

    def is_ramp_update(self, step: int) -> bool:
        """For masks that only ever lose, and so have nothing to choose after the ramp."""
        return step <= self.ramp_steps and self.is_update(step)

    @abstractmethod
    def _on_ramp(self, left: float, start: float) -> float:
        """The sparsity when the fraction `left` of the ramp is still to come."""


class CubicSchedule(Schedule):
    """Sparsity rises as 1 - (1 - n/T)^3."""

    def _on_ramp(self, left: float, start: float) -> float:
        return self.sparsity + (start - self.sparsity) * left**3


class GeometricSchedule(Schedule):
    """The logarithm of the number of surviving weights falls as 1 - (1 - n/T)^2.

    To 0.999, a cubic ramp leaves the last tenfold cut to its last fifth; this gives it over half.
    """

    def _on_ramp(self, left: float, start: float) -> float:
        density = 1 - self.sparsity
        return 1 - density * ((1 - start) / density) ** (left * left)
