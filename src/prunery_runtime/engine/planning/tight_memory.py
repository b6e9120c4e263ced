"""An arena for small devices, in which planes of different sizes share memory.

Borders then no longer stay zero by themselves, so a block is cleared when its time comes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prunery_runtime.engine.lowering.steps import ZERO, FromPlanes, Lowered
from prunery_runtime.engine.planning.memory import (
    LONGEST_OVERREAD,
    Memory,
    assign_slots,
    whole_lines,
)


@dataclass
class _Block:
    """Memory that is in use from step `born` to step `dies`."""

    born: int
    dies: int
    size: int
    start: int = 0


def shrinking_first(lowered: Lowered) -> Lowered:
    """A step that makes small planes from large ones moves up behind the last step that needs
    those, so that they go sooner."""
    places: list[int] = []
    touched = np.zeros(lowered.plane_count, int)
    for number, step in enumerate(lowered.steps):
        moves = isinstance(step, FromPlanes) and step.geometry.stride < step.source_geometry.stride
        reads = step.reads()
        stays = not moves or step is lowered.steps[-1]
        places.append(number if stays else touched[reads[reads != ZERO]].max(initial=0))
        touched[step.out] = places[-1]
        touched[reads] = np.maximum(touched[reads], places[-1])
    return replace(lowered, steps=[lowered.steps[n] for n in np.argsort(places, kind="stable")])


def plan_tight_memory(
    lowered: Lowered, scratch_bytes: Sequence[int]
) -> tuple[Memory, list[list[tuple[int, int]]]]:
    """Also, for each step, the start and size of each block to clear before it."""
    steps, (slot, slots_used) = lowered.steps, assign_slots(lowered)
    first = dict(zip(slots_used, np.cumsum([0, *slots_used.values()]).tolist(), strict=False))
    count = sum(slots_used.values())
    # The last place stands for the plane of zeros.
    place = np.full(lowered.plane_count, count)
    born, dies = np.full(count + 1, len(steps)), np.zeros(count + 1, int)
    for number, step in enumerate(steps):
        own = place[step.out] = first[step.geometry] + slot[step.out]
        born[own] = np.minimum(born[own], number)
        dies[own] = dies[place[step.reads()]] = number
    # Slots of one geometry and one lifetime make a block, and share their margins.
    blocks, members = [], []
    for geometry, start in first.items():
        lives = np.stack([born, dies], 1)[start : start + slots_used[geometry]]
        margin = whole_lines(geometry.margin * geometry.number.itemsize)
        for life in np.unique(lives, axis=0):
            alike = start + np.flatnonzero((lives == life).all(1))
            size = margin + whole_lines(len(alike) * geometry.stride)
            blocks.append(_Block(int(life[0]), int(life[1]), size))
            members.append((alike, margin + np.arange(len(alike)) * geometry.stride))
    scratch = [_Block(n, n, whole_lines(size)) for n, size in enumerate(scratch_bytes)]
    # A window reaches this far from a plane in lanes that are masked away, or in the zeros.
    reach = whole_lines(max((g.margin + g.pitch) * g.number.itemsize for g in slots_used))
    longest = max(g.stride for g in slots_used if not g.packed)
    zeros = longest + 2 * reach
    size = _place([*blocks, *scratch], zeros) + reach + LONGEST_OVERREAD
    offsets = np.full(count + 1, reach, np.int32)
    clears: list[list[tuple[int, int]]] = [[(0, zeros)], *([] for _ in steps[1:])]
    for block, (alike, within) in zip(blocks, members, strict=True):
        offsets[alike] = block.start + within
        # The caller has written the input by then, and it has no borders.
        clears[block.born] += [(block.start, block.size)] * (block.born > 0)
    rooms = {int(step.out[0]): room.start for step, room in zip(steps, scratch, strict=True)}
    return Memory(offsets[place], rooms, size), clears


def _place(blocks: list[_Block], floor: int) -> int:
    """The largest first, each as low as it fits. Returns the end of the highest."""
    placed: list[_Block] = []
    for block in sorted(blocks, key=lambda each: -each.size):
        block.start = floor
        alive = (each for each in placed if each.born <= block.dies and block.born <= each.dies)
        for other in sorted(alive, key=lambda each: each.start):
            if block.start + block.size <= other.start:
                break
            block.start = max(block.start, other.start + other.size)
        placed.append(block)
    return max(block.start + block.size for block in placed)
