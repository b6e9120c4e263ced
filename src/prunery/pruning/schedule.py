"""When masks change, and to what sparsity."""

from dataclasses import dataclass

LEAST_UPDATES = 35


@dataclass(frozen=True)
class CubicSchedule:
    """Sparsity rises as 1 - (1 - n/T)^3, where T is `ramp_end` of the `steps`."""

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
        return self.sparsity + (start - self.sparsity) * (1 - step / self.ramp_steps) ** 3

    def is_update(self, step: int) -> bool:
        """A short run gets a shorter interval, and the ramp's last step is always an update."""
        interval = max(1, min(self.interval, round(self.ramp_steps / LEAST_UPDATES)))
        return step % interval == 0 or step == self.ramp_steps
