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
        self._masks: dict[Geometry, int] = {}
        self.size = 0

    def store(self, table: np.ndarray, alignment: int = 4) -> tuple[int, int]:
        """The offsets of the table's start and end."""
        start = -(-self.size // alignment) * alignment
        self.tables.append((start, np.ascontiguousarray(table).ravel()))
        self.size = start + table.nbytes
        return start, self.size

    def mask(self, geometry: Geometry) -> int:
        """A plane with all ones at each pixel, and zero in the border."""
        if geometry not in self._masks:
            ones = geometry.planes(np.full((1, 1, 1), -1), np.dtype(f"i{geometry.number.itemsize}"))
            self._masks[geometry] = self.store(ones, LINE)[0]
        return self._masks[geometry]

    def join_tables(self) -> np.ndarray:
        joined = aligned_bytes(self.size)
        while self.tables:
            start, table = self.tables.pop()
            joined[start : start + table.nbytes] = np.frombuffer(table, np.uint8)
        return joined
