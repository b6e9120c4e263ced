"""A kernel with its arguments, and the tables that they refer to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from prunery.engine.kernels.builder import Kernel
from prunery.engine.lowering.geometry import Geometry
from prunery.engine.planning.memory import Memory
from prunery.engine.target import LINE, Target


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
    """What the calls of every step are made from, and the tables made so far."""

    def __init__(self, memory: Memory, scales: np.ndarray, target: Target) -> None:
        self.memory, self.scales, self.target = memory, scales, target
        self._tables: list[tuple[int, np.ndarray]] = []
        self._masks: dict[Geometry, int] = {}
        self._size = 0

    def store(self, table: np.ndarray, alignment: int = 4) -> tuple[int, int]:
        """The offsets of the table's start and end."""
        start = -(-self._size // alignment) * alignment
        self._tables.append((start, np.frombuffer(np.ascontiguousarray(table), np.uint8)))
        self._size = start + table.nbytes
        return start, self._size

    def mask(self, geometry: Geometry) -> int:
        """A plane with all ones at each pixel, and zero in the border."""
        if geometry not in self._masks:
            ones = geometry.planes(np.full((1, 1, 1), -1), np.dtype(f"i{geometry.number.itemsize}"))
            self._masks[geometry] = self.store(ones, LINE)[0]
        return self._masks[geometry]

    def join_tables(self) -> np.ndarray:
        joined = aligned_bytes(self._size)
        while self._tables:
            start, table = self._tables.pop()
            joined[start : start + len(table)] = table
        return joined
