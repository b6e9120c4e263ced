"""A kernel with its arguments, and the tables that they refer to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from prunery_runtime.engine.kernels.builder import Kernel
from prunery_runtime.engine.lowering.geometry import Geometry
from prunery_runtime.engine.planning.memory import Memory
from prunery_runtime.engine.target import LINE, Target


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: dict[str, float]


# The calls of a step that one thread makes, in order. A step's parts run side by side.
Part = list[Call]


def records(layout: np.dtype, count: int, /, **fields: Any) -> np.ndarray:
    table = np.zeros(count, layout)
    for name, values in fields.items():
        table[name] = values
    return table


def aligned_bytes(count: int) -> np.ndarray:
    spare = np.zeros(count + LINE, np.uint8)
    return spare[-spare.ctypes.data % LINE :][:count]


class Planner:
    """What the calls of every step are made from, and the tables made so far.

    Unless they are shaped for a `cached` processor, a sum's tables follow its matrix, row by row.
    """

    def __init__(
        self, memory: Memory, scales: np.ndarray, target: Target, cached: bool = True
    ) -> None:
        self.memory, self.scales, self.target, self.cached = memory, scales, target, cached
        self.tables: list[tuple[int, np.ndarray]] = []
        self._masks: dict[tuple[object, ...], int] = {}
        self.size = 0

    def store(self, table: np.ndarray, alignment: int = 4) -> tuple[int, int]:
        """The offsets of the table's start and end."""
        start = -(-self.size // alignment) * alignment
        self.tables.append((start, np.ascontiguousarray(table).ravel()))
        self.size = start + table.nbytes
        return start, self.size

    def mask(
        self, geometry: Geometry, shifts: tuple[int, ...] = (0,), spare_line: bool = False
    ) -> int:
        """For each shift, a plane with all ones where the pixel so far to the right is in the same
        row, and zero elsewhere and in the border."""
        if (key := (geometry, shifts, spare_line)) not in self._masks:
            places = np.arange(geometry.width) + np.array(shifts)[:, None, None]
            inside = (places >= 0) & (places < geometry.width)
            ones = geometry.planes(-1 * inside, np.dtype(f"i{geometry.number.itemsize}"))
            spare = np.zeros(spare_line * LINE // ones.itemsize, ones.dtype)
            self._masks[key] = self.store(np.append(ones, spare), LINE)[0]
        return self._masks[key]

    def join_tables(self) -> np.ndarray:
        joined = aligned_bytes(self.size)
        while self.tables:
            start, table = self.tables.pop()
            joined[start : start + table.nbytes] = np.frombuffer(table, np.uint8)
        return joined
