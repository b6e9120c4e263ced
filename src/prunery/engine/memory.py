"""Giving each plane an address in one arena. Only planes of one geometry share memory,
so borders, once zero, stay zero."""

import contextlib
import mmap
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from prunery.engine.geometry import LINE, Geometry
from prunery.engine.steps import ZERO, Plan
from prunery.errors import ModelFileError

# Kernels hold offsets as signed 32-bit counts of bytes.
MAX_ARENA_BYTES = (1 << 31) - 1
# The widest load starts inside a plane and runs on for this many floats.
_LONGEST_OVERREAD = 8 * LINE


@dataclass(frozen=True)
class Memory:
    """In floats. `dump` takes the rows that only fill out a tile."""

    address: np.ndarray
    dump: int
    size: int
    constants: list[tuple[np.ndarray, np.ndarray]]

    def offsets(self, planes: np.ndarray, shifts: np.ndarray | int = 0) -> np.ndarray:
        return ((self.address[planes] + shifts) * 4).astype(np.int32)

    def new_arena(self) -> np.ndarray:
        pages = mmap.mmap(-1, self.size * 4, access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_HUGEPAGE") and self.size * 4 > 1 << 20:
            # A tile touches a page for each input plane, which overflows the TLB.
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        return self.fill(np.frombuffer(pages, np.float32))

    def fill(self, zeros: np.ndarray) -> np.ndarray:
        for places, pixels in self.constants:
            zeros[places] = pixels
        return zeros


def plan_memory(plan: Plan) -> Memory:
    assert plan.inputs is not None
    slot, slots_used = _assign_slots(plan)
    reach = _whole_lines(max(g.length + 2 * g.margin for g in slots_used) + _LONGEST_OVERREAD)
    # The plane of zeros comes first, with room on both sides for any shift; then the dump.
    start, end = {}, 3 * reach
    for geometry, count in slots_used.items():
        start[geometry] = end + _whole_lines(geometry.margin)
        end = start[geometry] + _whole_lines(count * geometry.stride)
    if (end + reach) * 4 > MAX_ARENA_BYTES:
        raise ModelFileError("its activations need over 2 GiB")
    address = np.full(plan.plane_count, reach)
    for step in (plan.inputs, *(step for step, _ in plan.constants), *plan.steps):
        address[step.out] = start[step.geometry] + slot[step.out] * step.geometry.stride
    constants = [
        (address[step.out, None] + step.geometry.positions(), pixels.reshape(len(pixels), -1))
        for step, pixels in plan.constants
    ]
    return Memory(address, 2 * reach, end + reach, constants)


def _whole_lines(floats: int) -> int:
    return -(-floats // LINE) * LINE


def _assign_slots(plan: Plan) -> tuple[np.ndarray, dict[Geometry, int]]:
    assert plan.inputs is not None
    reads = [np.unique(step.reads(), return_counts=True) for step in plan.steps]
    last_read = np.full(plan.plane_count, -1)
    for number, (planes, _) in enumerate(reads):
        last_read[planes] = number
    slot, pool = np.zeros(plan.plane_count, int), np.zeros(plan.plane_count, int)
    used: dict[Geometry, int] = defaultdict(int)
    free: dict[int, list[int]] = defaultdict(list)
    pools: dict[Geometry, int] = {}

    def place(planes: np.ndarray, geometry: Geometry) -> None:
        # The slots freed last are the likeliest to be in the cache.
        stack = free[pools.setdefault(geometry, len(pools))]
        reused = [stack.pop() for _ in range(min(len(stack), len(planes)))]
        fresh = range(used[geometry], used[geometry] + len(planes) - len(reused))
        slot[planes], used[geometry] = [*sorted(reused), *fresh], fresh.stop

    last_read[ZERO] = -1
    for step in (plan.inputs, *(step for step, _ in plan.constants)):
        place(step.out, step.geometry)
        last_read[step.out] = -1
    for number, (step, (planes, readings)) in enumerate(zip(plan.steps, reads, strict=True)):
        dying = last_read[planes] == number
        own = step.overwritable()
        own = np.full(len(step.out), ZERO) if own is None else own
        in_place = np.isin(own, planes[dying & (readings == 1)])
        slot[step.out[in_place]] = slot[own[in_place]]
        place(step.out[~in_place], step.geometry)
        pool[step.out] = pools[step.geometry]
        freed = np.setdiff1d(planes[dying], own[in_place], assume_unique=True)
        for each in np.unique(pool[freed]).tolist():
            free[each] += slot[freed[pool[freed] == each]].tolist()
    return slot, used
