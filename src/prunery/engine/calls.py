"""A kernel with its arguments, and the tables that they point to."""

import functools
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from prunery.engine.codegen import Function
from prunery.engine.geometry import LINE, Geometry

# A call is the kernel's address and then its arguments, in this many 64-bit words.
CALL_WORDS = 10


class Kernel(Protocol):
    def build(self, f: Function) -> None: ...


@dataclass(frozen=True)
class Call:
    """An array stands for its address, and keeps the table alive."""

    kernel: Kernel
    arguments: tuple[int | float | np.ndarray, ...]

    def words(self, kernel_address: int) -> list[int]:
        words = [kernel_address, *map(_word, self.arguments)]
        return words + [0] * (CALL_WORDS - len(words))


# The calls of a step that one thread makes, in order. A step's parts run side by side.
Part = list[Call]


def _word(argument: int | float | np.ndarray) -> int:
    if isinstance(argument, np.ndarray):
        return int(argument.ctypes.data)
    return int(bits(argument)) if isinstance(argument, float) else int(argument)


def bits(values: float | np.ndarray) -> np.ndarray:
    """Floats as the 32-bit words that tables are made of."""
    return np.asarray(values, np.float32).view(np.int32)


def span(table: np.ndarray) -> tuple[np.ndarray, int]:
    """A table and the address of its end."""
    table = np.ascontiguousarray(table, np.int32)
    return table, table.ctypes.data + table.nbytes


@functools.lru_cache(maxsize=64)
def border_mask(geometry: Geometry) -> np.ndarray:
    """All ones at a pixel and zero in the border, starting on a cache line."""
    spare = np.zeros(geometry.length + 2 * LINE, np.int32)
    mask = spare[-spare.ctypes.data // 4 % LINE :]
    mask[geometry.positions()] = -1
    return mask
