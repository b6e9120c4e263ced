"""The time that a run has left, and how fast this machine trains."""

import math
import time

import torch
from torch import nn

from prunery.compress.fit.starts import BASELINE, BASELINE_ARCH, Start
from prunery.runs.settings.run import FINE_TUNING_BATCH
from prunery.terminal import duration
from prunery.train.hardware import Hardware
from prunery_runtime.errors import PruneryError

BASELINE_EPOCHS = 8
# An epoch is a pass over the training photos, within these numbers of steps.
FEWEST_STEPS, MOST_STEPS = 20, 100
# Guesses until they have been timed, in steps of the baseline.
_STEPS_TO_MEASURE, _STEPS_TO_CUT = 60, 60
_TIMED_STEPS = 3


def epoch_steps(photos: int) -> int:
    return min(MOST_STEPS, max(FEWEST_STEPS, photos // FINE_TUNING_BATCH))


class Clock:
    """`began` is by time.monotonic."""

    def __init__(self, minutes: float, began: float) -> None:
        self.minutes, self.began = minutes, began
        # Seconds: of a step, by net and against what Start expects; and of other chores.
        self.paces: dict[str, float] = {}
        self.chores: dict[str, float] = {}
        # For the test photos and the report.
        self.reserve = 0.0

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began

    @property
    def deadline(self) -> float:
        return self.began + 60 * self.minutes

    @property
    def left(self) -> float:
        """For the search."""
        return self.deadline - time.monotonic() - self.reserve

    def step_seconds(self, start: Start) -> float:
        return start.step_time * self.paces.get(start.arch, self.paces[BASELINE_ARCH])

    def note_steps(self, start: Start, seconds_each: float) -> None:
        self.paces[start.arch] = seconds_each / start.step_time

    def chore(self, name: str, start: Start) -> float:
        """Seconds to "cut" or to "measure" a candidate."""
        steps = _STEPS_TO_CUT if name == "cut" else _STEPS_TO_MEASURE
        guess = steps * self.step_seconds(BASELINE)
        return self.chores.get(name, guess) * math.sqrt(start.step_time)

    def note_chore(self, name: str, start: Start, seconds: float) -> None:
        self.chores[name] = seconds / math.sqrt(start.step_time)

    def time_baseline(self, model: nn.Module, hardware: Hardware) -> None:
        model.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = torch.ones(FINE_TUNING_BATCH, BASELINE.side, BASELINE.side, 3).movedim(3, 1)
        times = []
        for _ in range(_TIMED_STEPS):
            started = time.perf_counter()
            with hardware.autocast():
                model(images.to(hardware.device)).sum().backward()
            next(model.parameters()).sum().item()
            times.append(time.perf_counter() - started)
        # Reading, augmenting and validating add a quarter.
        self.note_steps(BASELINE, 1.25 * min(times))

    def require_baseline(self, photos: int, epochs: int, decoding: float) -> None:
        """Refuse at once if it cannot be trained and measured after so many seconds more."""
        training = epochs * epoch_steps(photos) * self.step_seconds(BASELINE)
        needed = self.spent + decoding + training + 3 * self.chore("measure", BASELINE)
        if needed > 60 * self.minutes:
            raise PruneryError(
                f"--minutes {self.minutes:g} is too short. On this machine, reading {photos:,} "
                f"photos and training the baseline alone take about {duration(needed)}. Give "
                f"--minutes {math.ceil((needed + 2 * training) / 60)} or more."
            )
