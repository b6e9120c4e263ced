"""Giving each plane an offset in one arena. Only planes of one geometry share memory,
so borders, once zero, stay zero."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prunery_runtime.engine.lowering.geometry import Geometry
from prunery_runtime.engine.lowering.matrices import WindowMatrix
from prunery_runtime.engine.lowering.steps import ZERO, Lowered, Sums, tally
from prunery_runtime.engine.target import LINE
from prunery_runtime.errors import ModelFileError

# Kernels hold offsets as signed 32-bit counts of bytes.
MAX_ARENA_BYTES = (1 << 31) - 1
# Each geometry has a mask as large as a plane, and a depthwise window one for each of its columns.
MAX_MASKED_PIXELS, MAX_MASKED_WINDOW_PIXELS = 1 << 26, 1 << 27
# The widest load starts inside a plane and runs on for this many bytes.
LONGEST_OVERREAD = 8 * LINE


@dataclass(frozen=True)
class Memory:
    """In bytes. `scratch` is a step's own room, by the step's first plane."""

    offsets: np.ndarray
    scratch: dict[int, int]
    size: int


def plan_memory(lowered: Lowered, scratch_bytes: Sequence[int] = (0,)) -> Memory:
    slot, slots_used = assign_slots(lowered)
    longest = max((g.length + 2 * g.margin) * g.cell for g in slots_used)
    reach = whole_lines(longest + LONGEST_OVERREAD)
    # The plane of zeros comes first, with room around it for any shift; then scratch.
    start, end = {}, 2 * reach + max(scratch_bytes)
    for geometry, count in slots_used.items():
        start[geometry] = end + whole_lines(geometry.margin * geometry.cell)
        end = start[geometry] + whole_lines(count * geometry.stride)
    if end + reach > MAX_ARENA_BYTES:
        raise ModelFileError("its activations need over 2 GiB")
    if sum(geometry.length for geometry in slots_used) > MAX_MASKED_PIXELS:
        raise ModelFileError(f"its sizes of plane come to over {MAX_MASKED_PIXELS:,} pixels")
    windows = {
        (step.geometry, frozenset(across for _, _, across in step.matrix.window))
        for step in lowered.steps
        if isinstance(step, Sums) and isinstance(step.matrix, WindowMatrix)
    }
    if sum(g.length * len(columns) for g, columns in windows) > MAX_MASKED_WINDOW_PIXELS:
        raise ModelFileError(f"its windows need masks of over {MAX_MASKED_WINDOW_PIXELS:,} pixels")
    offsets = np.full(lowered.plane_count, reach, np.int32)
    for step in lowered.steps:
        offsets[step.out] = start[step.geometry] + slot[step.out] * step.geometry.stride
    scratch = {int(step.out[0]): 2 * reach for step in lowered.steps}
    return Memory(offsets, scratch, end + reach)


def whole_lines(count: int) -> int:
    return -(-count // LINE) * LINE


def assign_slots(lowered: Lowered) -> tuple[np.ndarray, dict[Geometry, int]]:
    reads = [tally(step.reads()) for step in lowered.steps]
    last_read = np.full(lowered.plane_count, -1)
    for number, (planes, _) in enumerate(reads):
        last_read[planes] = number
    last_read[ZERO] = last_read[lowered.steps[0].out] = -1
    slot, pool = np.zeros(lowered.plane_count, int), np.zeros(lowered.plane_count, int)
    read_once = np.zeros(lowered.plane_count, bool)
    used: dict[Geometry, int] = defaultdict(int)
    free: dict[int, list[int]] = defaultdict(list)
    pools: dict[Geometry, int] = {}
    for number, (step, (planes, readings)) in enumerate(zip(lowered.steps, reads, strict=True)):
        read_once[planes] = (last_read[planes] == number) & (readings == 1)
        own = step.overwritable()
        own = np.full(len(step.out), ZERO) if own is None else own
        in_place = read_once[own]
        slot[step.out[in_place]] = slot[own[in_place]]
        pool[step.out] = pools.setdefault(step.geometry, len(pools))
        # The slots freed last are the likeliest to be in the cache.
        others, stack = step.out[~in_place], free[pools[step.geometry]]
        reused = [stack.pop() for _ in range(min(len(stack), len(others)))]
        fresh = range(used[step.geometry], used[step.geometry] + len(others) - len(reused))
        slot[others], used[step.geometry] = [*sorted(reused), *fresh], fresh.stop
        last_read[own[in_place]] = -1
        freed = planes[last_read[planes] == number]
        for each in sorted(set(pool[freed].tolist())):
            free[each] += slot[freed[pool[freed] == each]].tolist()
    return slot, used
