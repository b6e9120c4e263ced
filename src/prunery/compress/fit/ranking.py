"""Which start should do best within limits, judged with no training."""

from collections.abc import Mapping

from prunery.compress.build import draft
from prunery.compress.fit.building import Builder
from prunery.compress.fit.starts import BASELINE, Start
from prunery.runs.limits import COST_SETTINGS, Limits, cost_of
from prunery.train.linear_probe import fit_classifier

# Starts whose prior is further behind the best are not tried, and never more than so many.
_PRIOR_SLACK, _MOST_TRIED = 1.15, 4
# A linear head takes about as long as this many steps of training.
_STEPS_FOR_A_HEAD = 20
# Tuning evens out much of what a linear head shows, such as the size that a net is used to.
_MOST_TRUST, _PHOTOS_WORTH_THE_PRIOR, _NOISE_IN_A_LOSS = 0.7, 150, 0.05
_LOSS_FROM_HASTE = 0.4


class Ranking:
    """A linear head on the frozen net gives the loss, and the engine the time."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.measurements, self.clock = builder, builder.measurements, builder.clock
        self.costs: dict[str, dict[str, float]] = self.measurements.notes.setdefault("costs", {})
        self.losses: dict[str, float] = self.measurements.notes.setdefault("linear_heads", {})

    def best(self, starts: Mapping[Start, float], limits: Limits, seconds: float) -> Start:
        """`starts` has the share of the time that each needs at the least. New linear heads may
        take about `seconds`."""
        if len(starts) == 1:
            return next(iter(starts))
        priors = {
            start: start.prior_loss * self._penalty(start, limits) * (1 + _LOSS_FROM_HASTE * share)
            for start, share in starts.items()
        }
        likely = sorted(starts, key=priors.__getitem__)[:_MOST_TRIED]
        likely = [start for start in likely if priors[start] <= _PRIOR_SLACK * priors[likely[0]]]
        for start in likely:
            needed = _STEPS_FOR_A_HEAD * self.clock.step_seconds(start)
            if start.name not in self.losses and (needed <= seconds or start == likely[0]):
                seconds -= needed
                fit_classifier(model := self.builder.enter(start), self.builder.trainer.feed)
                self.losses[start.name] = self.measurements.val_loss(model)
        photos = len(self.measurements.data.val)
        trust = _MOST_TRUST * photos / (photos + _PHOTOS_WORTH_THE_PRIOR)

        def expected(start: Start) -> float:
            measured = (self.losses[start.name] + _NOISE_IN_A_LOSS) / start.prior_loss
            return priors[start] * measured**trust

        return min((start for start in likely if start.name in self.losses), key=expected)

    def must_cut(self, start: Start, limits: Limits) -> bool:
        return self._penalty(start, limits) > 1

    def _penalty(self, start: Start, limits: Limits) -> float:
        if start.arch not in self.costs:
            model = self.builder.enter(start._replace(side=BASELINE.side))
            file = draft(model, self.measurements.data, int16=True)
            self.costs[start.arch] = self.measurements.costs_of(file)
        # A net's last layers take the same time at any size, and a board holds rows, not planes.
        growth = {"speed": 0.15 + 0.85 * start.pixels, "ram": start.pixels**0.75}
        kept = dict.fromkeys(COST_SETTINGS, 1.0) | {
            goal: most / cost_of(self.costs[start.arch], goal) / growth.get(goal, 1)
            for goal, most in limits.on_cost.items()
        }
        # RAM falls only as whole channels go, which takes a far deeper cut.
        of_time, of_bytes = min(kept["speed"], kept["ram"] ** 3), min(kept["size"], kept["flash"])
        return start.loss_from_cutting(of_time, of_bytes)
