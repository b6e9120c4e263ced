"""A program as the constant arrays of model.c. templates/layout.c declares their records."""

from collections.abc import Sequence
from typing import NamedTuple

from prunery.export.board.arena import Arena
from prunery.export.board.schedule import Schedule
from prunery.export.board.steps import Step, UnfitError
from prunery.export.board.work import staging

_TENSOR_BYTES, _STEP_BYTES = 16, 48
_LARGEST_FIELD = 32767


class Tables(NamedTuple):
    """A call is twice its step's number, plus one if it is that step's first."""

    weights: bytes
    tensors: Sequence[tuple[int, ...]]
    steps: Sequence[tuple[int, ...]]
    calls: list[int]

    @property
    def call_bytes(self) -> int:
        return 1 if max(self.calls) < 256 else 2

    @property
    def size(self) -> int:
        records = _TENSOR_BYTES * len(self.tensors) + _STEP_BYTES * len(self.steps)
        return len(self.weights) + records + self.call_bytes * len(self.calls)


def tables_of(steps: list[Step], schedule: Schedule, arena: Arena) -> Tables:
    """Each step's output is the tensor of its own number."""
    numbers = {step.out: number for number, step in enumerate(steps)}
    at_once = {call.step: call.rows for call in schedule.calls}
    weights, tensors, records = bytearray(), [], []

    def stored(table: bytes) -> int:
        weights.extend(table + bytes(-len(table) % 4))
        return (len(weights) - len(table)) // 4

    curves = {each: stored(each) for each in dict.fromkeys(s.activation.curve for s in steps)}
    for step in steps:
        out, window, activation = step.out, step.window, step.activation
        held, rows = schedule.held[out], at_once.get(step, 1)
        # A mean's 32-bit sums end as 16-bit values, side by side.
        plane = 1 if out.is_pixel else held * out.row_words
        tensors.append((arena.places[out], plane, *out.shape[1:], held, out.row_words))
        first, last = (step.inputs or (out,))[0], (step.inputs or (out,))[-1]
        pairs, _, line_words = staging(step, rows)
        shape = (*window.size, *window.stride, *window.dilation, *window.before)
        if max(map(abs, (*shape, line_words, 2 * len(steps)))) > _LARGEST_FIELD:
            raise UnfitError(f"{step.name} is past the sizes that a board's tables can hold.")
        low = curves[activation.curve] if activation.curve else activation.low
        records.append(
            (
                *(stored(step.table), arena.places.get(step, 0), numbers[first], numbers[last]),
                *(out.shape[0], rows, pairs, line_words, window.span(0), window.span(1)),
                *(*window.stride, *window.before, window.phases, step.fill, low, activation.high),
                *(int(step.kind), int(activation.function), step.fine_bits),
            )
        )
    calls = [2 * numbers[call.step.out] + (call.row == 0) for call in schedule.calls]
    # An entry is loaded as four bytes.
    return Tables(bytes(weights) + bytes(4), tensors, records, calls)
