"""Where each tensor and each step's scratch lie. Those that are never needed together overlap."""

from collections import defaultdict
from typing import NamedTuple

from prunery.export.board.schedule import Schedule, scratch_words
from prunery.export.board.steps import TILE, Kind, Step, Tensor

Owner = Tensor | Step


class Arena(NamedTuple):
    """In words. It starts with a count of rows for each step."""

    size: int
    places: dict[Owner, int]


class _Block(NamedTuple):
    words: int
    # A bit for each call during which it is needed.
    calls: int
    owners: tuple[Owner, ...]


def plan_arena(steps: list[Step], schedule: Schedule, for_the_picture: int) -> Arena:
    blocks, start = _blocks(steps, schedule, for_the_picture), (len(steps) + 1) // 2
    orders = (
        sorted(blocks, key=lambda each: -each.words),
        sorted(blocks, key=lambda each: -each.words * each.calls.bit_count()),
        sorted(blocks, key=lambda each: (each.calls.bit_length(), -each.words), reverse=True),
    )
    return min((_packed(order, start) for order in orders), key=lambda arena: arena.size)


def _blocks(steps: list[Step], schedule: Schedule, for_the_picture: int) -> list[_Block]:
    written: dict[Tensor, dict[int, int]] = defaultdict(dict)
    read: dict[Tensor, dict[int, int]] = defaultdict(dict)
    scratch: dict[Step, _Block] = {}
    for time, (step, row, rows) in enumerate(schedule.calls):
        for tensor in step.inputs:
            read[tensor].update(dict.fromkeys(step.reads(tensor, row, rows), time))
        for each in [0] if step.kind == Kind.MEAN else range(row, row + rows):
            written[step.out].setdefault(each, time)
            read[step.out][each] = time
        calls = scratch[step].calls if step in scratch else 0
        words = scratch_words(step, rows, for_the_picture)
        scratch[step] = _Block(words, calls | 1 << time, (step,))
    # The picture's last rows may be taken after the answer is made.
    read[steps[-1].out][0] = len(schedule.calls)

    def takes_over(out: Tensor, tensor: Tensor) -> bool:
        """Each row is read for the last time as it is overwritten, and lasts until it is read."""
        held = schedule.held[out]
        return held == schedule.held[tensor] and all(
            read[tensor][row] == time
            and written[tensor].get(row + held, read[out][row] + 1) > read[out][row]
            for row, time in written[out].items()
        )

    blocks: dict[Tensor, _Block] = {}
    for step in steps:
        out, calls = step.out, 0
        for row, time in written[out].items():
            calls |= (2 << read[out][row]) - (1 << time)
        block = _Block(out.words(schedule.held[out]), calls, (out,))
        # Along a chain of rings, a later row could land on one that is still needed.
        fresh = [t for t in step.may_overwrite if t in blocks and takes_over(out, t)]
        if taken := [
            t for t in fresh if len(blocks[t].owners) == 1 or schedule.held[t] == t.height
        ]:
            old = blocks.pop(taken[0])
            block = _Block(old.words, calls | old.calls, (*old.owners, out))
        blocks[out] = block
    return [*blocks.values(), *scratch.values()]


def _packed(blocks: list[_Block], start: int) -> Arena:
    placed: list[tuple[int, _Block]] = []
    for block in blocks:
        at = start
        for place, words in sorted((p, b.words) for p, b in placed if b.calls & block.calls):
            if place >= at + block.words:
                break
            at = max(at, place + words)
        placed.append((at, block))
    # A row's last tile reads past its end.
    size = max(at + block.words for at, block in placed) + TILE
    return Arena(size, {owner: at for at, block in placed for owner in block.owners})
