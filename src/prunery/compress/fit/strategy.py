"""What `fit` tries next. It works in rounds, each of which aims at a time and a size: choose a
start, tune it, cut it to the aim, and let it recover."""

import math
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any

from prunery.compress.fit.building import RECOVERY_STEP, Builder, start_of
from prunery.compress.fit.clock import epoch_steps
from prunery.compress.fit.levels import SURE_LEVEL, aim_at, next_level
from prunery.compress.fit.ranking import Ranking
from prunery.compress.fit.starts import BASELINE, Start
from prunery.compress.search.loop import Proposal, pick
from prunery.runs.limits import Limits, cost_of
from prunery.runs.report.summary import aim_text, costs_text
from prunery.runs.result import Candidate
from prunery.terminal import say

# The fewest epochs, and the most passes over the photos.
_TUNING, _RECOVERY = (4, 12), (3, 24)
_TUNING_SHARE, _RANKING_SHARE = 0.3, 0.12
# A round lasts at least so many epochs of the baseline, and cuts so often.
_EPOCHS_IN_A_ROUND, _CUTS_IN_A_ROUND = 12, 3
# The share of a limit that a cut aims for, and the least that is not worth another try.
_AIM, _CLOSE, _MOST_CUTS = {"speed": 0.94, "size": 0.96, "ram": 0.96, "flash": 0.96}, 0.85, 4
# A formula must fall by this power of the wanted share, since not all of a cost can be cut.
_POWER = {"speed": 1.5, "size": 1.12, "ram": 2.0, "flash": 1.2}
# In the engine, dense layers have the faster kernels, so their first cut gains little time.
_POWER_FROM_DENSE = _POWER | {"speed": 2.1}
_LEAST_KEPT = 0.002
# A level is no limit, and a try lacks the 8-bit inputs that speed the finished model up.
_NEAR_AN_AIM = 1.06
# Recovery takes away no more of a raw cut's loss than this.
_HOPELESS_CUT = 2.5
# Nor does it make up for a tuned net that is so many standard errors short.
_HOPELESS_ERRORS = 2.5
_WEAKER, _MOST_HASTE = 1.3, 0.6

Steps = Generator[Proposal, None, None]


class Rounds:
    """`limits` are the user's, but for a least accuracy that may be the baseline's."""

    def __init__(
        self,
        builder: Builder,
        starts: Sequence[Start],
        limits: Limits,
        first_level: float,
        against_baseline: bool,
    ) -> None:
        self.builder, self.starts, self.limits = builder, starts, limits
        self.clock, self.measurements = builder.clock, builder.measurements
        self.ranking, self.first_level = Ranking(builder), first_level
        self.steps = epoch_steps(len(builder.photos.pool))
        self.against_baseline = against_baseline
        # The share of its least time that a round gets. A hasty one is better than none.
        self.haste = 1.0

    def __call__(self, tried: Sequence[Candidate]) -> Iterator[Proposal]:
        self.tried = tried
        yield from map(Proposal, [*self.builder.records])
        # The level and the start of each round so far.
        attempts: list[list[Any]] = self.measurements.notes.setdefault("attempts", [])
        if not attempts:
            usual = min(map(self._least_seconds, self.starts))
            self.haste = min(1, max(_MOST_HASTE, 0.95 * self.clock.left / usual))
        while True:
            level, aim = self._next_aim(attempts)
            fresh = [start for start in self._promising() if [level, *start] not in attempts]
            seconds = self._round_seconds()
            quickest = min(map(self._least_seconds, fresh), default=math.inf)
            if level is None or quickest > self.clock.left:
                break
            seconds = max(seconds, quickest)
            shares = {start: self._least_seconds(start) / seconds for start in fresh}
            affordable = {start: share for start, share in shares.items() if share <= 1}
            ends = self.clock.left - seconds
            start = self.ranking.best(affordable, aim, _RANKING_SHARE * seconds)
            yield from self._round(start, level, aim, ends)
            attempts.append([level, *start])
            last = self.tried[-1]
            if last["settled"] and abs(self.limits.points_over(last)) < last["drop_error"]:
                # Too close to call, and a deeper cut would not be sure either.
                yield from self._longer(last, self._round_seconds())
        if source := self._worth_longer():
            yield from self._longer(source, self.clock.left)

    def _promising(self) -> Sequence[Start]:
        """Once a model fits the limits, time is better spent on it than on far weaker starts."""
        fitting = [each for each in self._settled() if self.limits.allow(each)]
        best = pick(fitting, self.limits)
        if self.limits.min_accuracy or not best or start_of(best) == BASELINE:
            return self.starts
        most = _WEAKER * start_of(best).prior_loss
        return [start for start in self.starts if start.prior_loss <= most]

    def _next_aim(self, attempts: list[list[Any]]) -> tuple[float | None, Limits]:
        if not self.limits.min_accuracy:
            return 0.0, self.limits
        levels = [level for level, *_ in attempts]
        baseline = self.measurements.baseline_ms, self.measurements.baseline_bytes
        # A net may also meet an aim with no cut.
        judged = [
            each | {"level": aimed}
            for aimed in set(levels)
            for each in self._settled()
            if each.get("level") == aimed
            or aim_at(aimed, *baseline, self.limits).cost_ratio(each) <= 1
        ]
        level = next_level(levels, judged, self.limits, self.against_baseline)
        level = level if attempts else self.first_level
        return level, aim_at(level or 0, *baseline, self.limits)

    def _round_seconds(self) -> float:
        """A short one first, so that a model exists early; then longer ones, if there is time."""
        least = _EPOCHS_IN_A_ROUND * self._epoch(BASELINE) + self._chores(BASELINE)
        left = self.clock.left
        if left < 1.7 * least:
            return left
        if not any("level" in each for each in self.tried):
            return 1.3 * least
        return max(least, left / (3 if self.limits.min_accuracy else 1.6))

    def _epoch(self, start: Start) -> float:
        return self.steps * self.clock.step_seconds(start)

    def _chores(self, start: Start) -> float:
        chore = partial(self.clock.chore, start=start)
        return _CUTS_IN_A_ROUND * chore("cut") + chore("measure")

    def _least_seconds(self, start: Start) -> float:
        seconds = _RECOVERY[0] * RECOVERY_STEP * self._epoch(start) + self._chores(start)
        if start.name not in self.builder.records:
            seconds += _TUNING[0] * self._epoch(start) + self.clock.chore("measure", start)
        return self.haste * seconds

    def _settled(self) -> list[Candidate]:
        return [each for each in self.tried if each["settled"] and "fault" not in each]

    def _round(self, start: Start, level: float, aim: Limits, ends: float) -> Steps:
        """It is to end when the clock has `ends` seconds left."""
        say(f"Aiming at {aim_text(aim)} with {start.name}")
        facts = {**start._asdict(), "level": level}
        if start.name not in self.builder.records:
            yield self._tuning(start, aim, self.clock.left - ends)
        dense = self.builder.records[start.name]
        if aim.cost_ratio(dense) <= 1 or self._is_beaten(dense, 1):
            return
        binding = {goal: most for goal, most in aim.on_cost.items() if cost_of(dense, goal) > most}
        above = [
            each
            for each in self._settled()
            if start_of(each) == start and all(cost_of(each, g) > m for g, m in binding.items())
        ]
        parent = min(above or [dense], key=aim.cost_ratio)
        # Once more if training, or the care with which int16 is then made, has put it over.
        for _ in range(2):
            cut = yield from self._cut_to(aim, parent, facts)
            if not self.limits.min_accuracy and self._is_beaten(cut, _HOPELESS_CUT):
                return
            yield self._recovery(cut, parent, facts, self.clock.left - ends)
            parent, hard = self.tried[-1], self.limits
            if hard.cost_ratio(parent) <= 1 or aim.cost_ratio(cut) > 1:
                return
            if self.clock.left < self._chores(start) and pick(self._settled(), hard) != parent:
                return

    def _is_beaten(self, candidate: Candidate, slack: float) -> bool:
        """Whether no cut of it is likely to be picked."""
        if self.limits.min_accuracy:
            return self.limits.points_over(candidate) > _HOPELESS_ERRORS * candidate["drop_error"]
        fitting = [each["val_loss"] for each in self._settled() if self.limits.allow(each)]
        return candidate["val_loss"] > slack * min(fitting, default=math.inf)

    def _tuning(self, start: Start, aim: Limits, seconds: float) -> Proposal:
        """From the same net at another size of picture, if that has been tuned."""
        kin = [each for each in self._settled() if each["name"] == start_of(each).name]
        parent = next((each["name"] for each in kin[::-1] if each["arch"] == start.arch), None)
        share = _TUNING_SHARE if self.ranking.must_cut(start, aim) else 0.85
        seconds = max(share * seconds, self.haste**2 * _TUNING[0] * self._epoch(start))
        epochs = self._epochs(seconds / self._epoch(start), _TUNING[1] // (2 if parent else 1))
        phases = partial(self.builder.tuning, start, epochs, seconds)
        facts = {**start._asdict(), "parent": parent, "margin": self._margin(0)}
        return Proposal(start.name, parent, phases, facts=facts)

    def _cut_to(
        self, aim: Limits, parent: Candidate, facts: dict[str, Any]
    ) -> Generator[Proposal, None, Candidate]:
        """Each try corrects the next. Gives the mildest that fits, or else the nearest."""
        start, cuts, last = start_of(parent), [], parent
        kept = dict.fromkeys(aim.on_cost, 1.0)
        self.builder.probes.clear()
        for _ in range(_MOST_CUTS):
            power = _POWER if "level" in last or aim.target else _POWER_FROM_DENSE
            for goal, most in aim.on_cost.items():
                share = (_AIM[goal] * most / cost_of(last, goal)) ** power[goal]
                kept[goal] = min(0.99, max(_LEAST_KEPT, kept[goal] * share))
            name, cut = f"try-{len(self.tried)}", partial(self.builder.cut, start, kept)
            yield Proposal(name, parent["name"], cut=cut, probe=True, facts=facts)
            cuts.append(last := self.tried[-1])
            say(f"Cut and re-fitted: {costs_text(last)}, validation {last['val_accuracy']:.1f}%")
            near = [each for each in cuts if aim.cost_ratio(each) <= _NEAR_AN_AIM]
            fitting = [each for each in near if self.limits.cost_ratio(each) <= 0.99]
            if any(aim.cost_ratio(each) >= _CLOSE for each in fitting):
                break
            if fitting and self.clock.left < self._least_seconds(start):
                break
        return max(fitting, key=aim.cost_ratio) if fitting else min(cuts, key=aim.cost_ratio)

    def _recovery(
        self, source: Candidate, parent: Candidate, facts: dict[str, Any], seconds: float
    ) -> Proposal:
        start = start_of(parent)
        seconds -= self.clock.chore("measure", start)
        epochs = self._epochs(seconds / (RECOVERY_STEP * self._epoch(start)), _RECOVERY[1])
        phases = partial(self.builder.recovery, start, start.name, epochs, seconds)
        number = sum(each["name"].startswith(start.name) for each in self.tried)
        facts = facts | {"parent": parent["name"], "margin": self._margin(facts.get("level", 0))}
        return Proposal(f"{start.name}-cut{number}", source["name"], phases, facts=facts)

    def _worth_longer(self) -> Candidate | None:
        """The best cut, or a cheaper one that lacks only its margin."""
        best = pick(settled := self._settled(), self.limits)
        cheaper = [
            each
            for each in settled
            if self.limits.min_accuracy
            and "level" in each
            and (not best or (each["fits"] and each["cost_kept"] < best["cost_kept"]))
        ]
        return min(cheaper, key=lambda each: each["val_loss"], default=best)

    def _longer(self, source: Candidate, seconds: float) -> Steps:
        start = start_of(source)
        needed = 2 * RECOVERY_STEP * self._epoch(start) + self.clock.chore("measure", start)
        if "level" in source and seconds > needed:
            say(f"Training {source['name']} for longer")
            # The same weights are left, whatever another timing says.
            facts = {**start._asdict(), "level": source["level"], "cost_kept": source["cost_kept"]}
            yield self._recovery(source, source, facts, seconds)

    def _epochs(self, affordable: float, most_passes: int) -> int:
        """A few more than seem to fit: the trainer keeps to the time."""
        return max(1, min(self.builder.photos.epochs_for(most_passes), round(1.15 * affordable)))

    def _margin(self, level: float) -> float:
        """In standard errors of the validation accuracy: one, or two against the baseline's, which
        is as noisy. Models at least as large as those that usually beat it need only match it."""
        least, photos = self.limits.min_accuracy or 0, len(self.builder.photos.data.val)
        errors = 2 * (level > SURE_LEVEL) if self.against_baseline else 1
        # As if one more were right and one wrong, since a perfect score is not sure either.
        share = (least / 100 * photos + 1) / (photos + 2)
        return errors * 100 * math.sqrt(share * (1 - share) / photos) if least else 0.0
