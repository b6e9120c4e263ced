"""In which order rows are made.

The steps are cut into stretches. Within one, a step makes a row only when the next needs it, so a
tensor holds only the few rows under a window. Between them, tensors are whole. A step that has a
stretch to itself does all its rows in one call, which is faster on small planes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from prunery.export.board.rates import RATES
from prunery.export.board.steps import LINEAR_KINDS, Kind, Step, Tensor
from prunery.export.board.work import instructions_of, staging, work_of

# So that a very deep net is planned in seconds.
_LONGEST_STRETCH = 48


class Call(NamedTuple):
    step: Step
    row: int
    rows: int


class Schedule(NamedTuple):
    """`held` has the rows of each tensor's ring, and `loads` each step's stretch's words."""

    calls: list[Call]
    held: dict[Tensor, int]
    loads: dict[Step, int]


class _Plan(NamedTuple):
    words: int
    instructions: float
    cuts: tuple[int, ...]


def scratch_words(step: Step, rows: int, for_the_picture: int) -> int:
    return for_the_picture if step.kind == Kind.INPUT else math.prod(staging(step, rows))


def schedule(steps: Sequence[Step], for_the_picture: int) -> Schedule:
    """The cuts that give the least product of memory and instructions."""
    stretches = _Stretches(steps, for_the_picture)
    best = [[_Plan(0, 0.0, (0,))]]
    for stop in range(1, len(steps) + 1):
        found = [
            _Plan(max(plan.words, words), plan.instructions + instructions, (*plan.cuts, stop))
            for start, words, instructions in stretches.ending_at(stop)
            for plan in best[start]
        ]
        best.append([])
        for plan in sorted(found):
            if not best[-1] or plan.instructions < best[-1][-1].instructions:
                best[-1].append(plan)
    cuts = min(best[-1], key=lambda plan: plan.words * plan.instructions).cuts
    whole = Schedule([], {}, {})
    for start, stop in itertools.pairwise(cuts):
        calls, held = stretches.streamed(start, stop)
        whole.calls.extend(calls)
        whole.held.update(held)
        whole.loads.update(dict.fromkeys(steps[start:stop], stretches.words(start, stop, held)))
    return whole


class _Stretches:
    def __init__(self, steps: Sequence[Step], for_the_picture: int) -> None:
        self.steps, self.for_the_picture = steps, for_the_picture
        self.last_read = {each: n for n, step in enumerate(steps) for each in step.inputs}
        self.last_read[steps[-1].out] = len(steps)
        rates = RATES["cortex-m4"]
        self.by_row = [instructions_of(work_of(step, 1), rates) for step in steps]
        self.at_once = [instructions_of(work_of(step, step.rows), rates) for step in steps]
        # Before each step: the tensors that are made, and are still to be read.
        self.waiting: list[list[Tensor]] = [[]]
        for number, step in enumerate(steps):
            made = [*self.waiting[-1], step.out]
            self.waiting.append([each for each in made if self.last_read.get(each, 0) > number])

    def ending_at(self, stop: int) -> list[tuple[int, int, float]]:
        """Each one's start, words and instructions."""
        steps, first = self.steps, stop - 1
        # Nothing can follow a single pixel row by row, nor lead to a linear layer.
        while first and stop - first < _LONGEST_STRETCH and steps[first].kind not in LINEAR_KINDS:
            if steps[first - 1].out.is_pixel:
                break
            first -= 1
        _, held = self.streamed(first, stop)
        alone = stop - 1, self.words(stop - 1, stop, held), self.at_once[stop - 1]
        starts = range(first, stop - 1)
        return [alone, *((n, self.words(n, stop, held), sum(self.by_row[n:stop])) for n in starts)]

    def words(self, start: int, stop: int, held: dict[Tensor, int]) -> int:
        """An estimate, in which single rows share their memory."""
        steps, before, after = self.steps[start:stop], self.waiting[start], self.waiting[stop]
        lasting = sum(each.words(each.height) for each in before)
        single_rows, passing = set(), 0
        for number, step in enumerate(steps, start):
            out = step.out
            takes_over = any(
                t in before and self.last_read[t] == number for t in step.may_overwrite
            )
            if out not in after and held[out] == 1:
                single_rows.add(out)
            elif not (takes_over and out in after):
                lasting += out.words(held[out])
            rows = sum(each.words(1) for each in {out, *step.inputs} & single_rows)
            at_once = step.rows if len(steps) == 1 else 1
            passing = max(passing, rows + scratch_words(step, at_once, self.for_the_picture))
        return lasting + passing

    def streamed(self, start: int, stop: int) -> tuple[list[Call], dict[Tensor, int]]:
        """The calls, and the rows that each tensor must hold."""
        steps, after = self.steps[start:stop], self.waiting[stop]
        held = {step.out: step.out.height if step.out in after else 1 for step in steps}
        if len(steps) == 1:
            return [Call(steps[0], 0, steps[0].rows)], {steps[0].out: steps[0].out.height}
        makers, done, calls = {step.out: step for step in steps}, dict.fromkeys(steps, 0), []

        def make_row(step: Step) -> None:
            needs = [(t, step.reads(t, done[step], 1)) for t in step.inputs if t in makers]
            for tensor, rows in needs:
                while rows and done[makers[tensor]] < rows.stop:
                    make_row(makers[tensor])
            for tensor, rows in needs:
                held[tensor] = max(held[tensor], done[makers[tensor]] - rows.start if rows else 1)
            calls.append(Call(step, done[step], 1))
            done[step] += 1

        # The whole picture is read in any case, to see whether it is blank.
        for ends in (
            [s for s in steps if s.out in after],
            [s for s in steps if s.kind == Kind.INPUT],
        ):
            while due := [step for step in ends if done[step] < step.rows]:
                make_row(min(due, key=lambda step: (done[step] + 1) / step.rows))
        return calls, held
