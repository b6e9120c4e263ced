"""Proposals for limits on cost, or a sparsity: one run of training, steered by measurements."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial

from prunery.compress.search.building import CostSteps
from prunery.compress.search.loop import Proposal
from prunery.pruning.by_cost import CostLimit
from prunery.runs.limits import COST_SETTINGS, Limits, cost_of, cost_text
from prunery.runs.result import UNPRUNED, Candidate
from prunery.runs.settings.schema import flag
from prunery_runtime.errors import PruneryError

# How the names of the measurements in mid-training begin.
STOP = "stop-"
# The share of a limit that is aimed for. A time wanders from one measurement to the next.
_AIM = {"speed": 0.95, "size": 0.995, "ram": 0.99, "flash": 0.99}
# A board's time is counted, so it does not.
_AIM_ON_A_BOARD = _AIM | {"speed": 0.99}
# A trained model that is further over its limit than this is trained again, and not just cut.
_RETRAIN_ABOVE = 1.04
# Each cut that falls short aims lower by this share more.
_MOST_CUTS, _TIGHTENING = 5, 0.02


class Steering:
    """The cost formulas guide the pruner, and each measurement corrects their scale."""

    def __init__(self, steps: CostSteps, limits: Limits) -> None:
        self.steps, self.limits, self.measurements = steps, limits, steps.measurements
        self.aim = _AIM_ON_A_BOARD if limits.target else _AIM
        # By goal: what the model takes with next to no weights, and what its weights may add.
        self.overhead: dict[str, float] = {}
        self.allowed: list[CostLimit] = []

    def __call__(self, tried: Sequence[Candidate]) -> Iterator[Proposal]:
        settings, allowed = self.steps.settings, self.allowed
        removed = (yield from self._plan(tried)) if self.limits.on_cost else settings.sparsity
        if removed is None:
            return
        phases = partial(self.steps.phases, "prune", settings.epochs, removed, allowed, self._stop)
        yield Proposal("pruned", phases=phases)
        for number in range(1, _MOST_CUTS + 1):
            last, name = tried[-1], f"cut-{number}"
            if (ratio := self.limits.cost_ratio(last)) <= 1 or "fault" in last:
                return
            self._correct(last)
            for limit in allowed:
                limit.most *= 1 - _TIGHTENING * (number - 1)
            removed = 1 - last["cost_kept"] / ratio
            if ratio > _RETRAIN_ABOVE and number <= 2:
                epochs = max(1, settings.epochs // 4)
                phases = partial(self.steps.phases, name, epochs, removed, allowed)
                yield Proposal(name, last["name"], phases)
            else:
                yield Proposal(name, last["name"], cut=partial(self.steps.trim, removed, allowed))

    def _plan(self, tried: Sequence[Candidate]) -> Generator[Proposal, None, float | None]:
        """The share of the cost to remove, from untrained probes. None if the start fits."""
        uncut, costs = self.measurements.cost_kept(), self.measurements.costs
        yield self._probe("least", [CostLimit(self.measurements.goal_costs, 0.0)])
        for goal, most in self.limits.on_cost.items():
            self.overhead[goal] = cost_of(tried[-1], goal)
            self._require_room(goal, most)
            self.allowed.append(
                CostLimit(costs[goal], self.aim[goal] * (most - self.overhead[goal]))
            )
        for name in ("trial-1", "trial-2"):
            yield self._probe(name, self.allowed)
            self._correct(probe := tried[-1])
            # A probe is quantised in haste, and the delivered file may have wider layers.
            if probe["cost_kept"] >= uncut and self.limits.cost_ratio(probe) <= 1:
                yield Proposal(UNPRUNED)
                if self.limits.cost_ratio(tried[-1]) <= 1:
                    return None
                self._correct(tried[-1])
        return 1 - min(probe["cost_kept"], 0.99 * uncut)

    def _probe(self, name: str, limits: Sequence[CostLimit]) -> Proposal:
        return Proposal(name, cut=partial(self.steps.cut, limits), probe=True)

    def _stop(self, number: int) -> None:
        self._correct(self.measurements.of(f"{STOP}{number}", settled=False))

    def _correct(self, current: Candidate) -> None:
        """Scale the formulas, so that they give what was measured of the model as it is now."""
        for (goal, overhead), limit in zip(self.overhead.items(), self.allowed, strict=True):
            # A difference within the noise says nothing.
            if (added := cost_of(current, goal) - overhead) > (1 - self.aim[goal]) * overhead:
                limit.scale = added / limit.costs.of_weights(self.measurements.masks())

    def _require_room(self, goal: str, most: float) -> None:
        if self.overhead[goal] < most:
            return
        dense = self.measurements.trainer.folder.stage_weights("dense")
        limit, also = flag(COST_SETTINGS[goal]), " or --image-size" * (goal in ("speed", "ram"))
        raise PruneryError(
            f"No model fits {limit} {cost_text(goal, most)}: with next to no weights left, this "
            f"one still takes {cost_text(goal, self.overhead[goal])}. "
            f"Raise {limit}, or choose a smaller --arch{also}."
            + (f" --weights {dense} reuses the dense model." if dense.exists() else "")
        )
