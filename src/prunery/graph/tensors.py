"""Tensors held as their non-zero entries."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class SparseTensor:
    """`positions` are flat, ascending indices."""

    shape: tuple[int, ...]
    positions: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, tensor: "np.ndarray | SparseTensor") -> "SparseTensor":
        if isinstance(tensor, SparseTensor):
            return tensor
        positions = np.flatnonzero(tensor)
        return cls(tensor.shape, positions, tensor.ravel()[positions])

    @classmethod
    def from_gaps(
        cls, shape: tuple[int, ...], gaps: np.ndarray, values: np.ndarray
    ) -> "SparseTensor":
        if gaps.dtype not in (np.uint8, np.uint16) or gaps.ndim != 1 or values.ndim != 1:
            raise ValueError("a sparse tensor is not two flat arrays of the right types")
        has_value = gaps != np.iinfo(gaps.dtype).max
        positions = np.cumsum(gaps + has_value, dtype=np.int64)[has_value] - 1
        if len(positions) != len(values) or (len(values) and positions[-1] >= math.prod(shape)):
            raise ValueError("a sparse tensor's entries do not fit its shape")
        return cls(shape, positions.astype(np.int32), values)

    def gaps(self, kind: type[np.unsignedinteger]) -> np.ndarray:
        """The zeros before each value. The type's largest number skips that many, with no value."""
        zeros, skip = np.diff(self.positions, prepend=-1) - 1, np.iinfo(kind).max
        places = np.cumsum(zeros // skip + 1) - 1
        gaps = np.full(places[-1] + 1 if len(places) else 0, skip, kind)
        gaps[places] = zeros % skip
        return gaps

    def row_counts(self) -> np.ndarray:
        starts = np.arange(self.shape[0] + 1) * math.prod(self.shape[1:])
        return np.diff(np.searchsorted(self.positions, starts.astype(self.positions.dtype)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        dense = np.zeros(self.shape, dtype or self.values.dtype)
        dense.ravel()[self.positions] = self.values
        return dense


@dataclass(frozen=True)
class RoundedTensor(SparseTensor):
    """Each value is a whole number of its row's step, and that number has `bits` bits.

    A byte of `steps` stands for the 8-bit step 2^((byte - 192) / 4). A 16-bit one is a 256th of it.
    """

    steps: np.ndarray
    bits: int

    @classmethod
    def rounding(cls, tensor: np.ndarray, bits: int) -> "RoundedTensor":
        rows = tensor.reshape(len(tensor), -1)
        least = np.maximum(np.abs(rows).max(1) / 127, 1e-30)
        steps = np.clip(np.ceil(4 * np.log2(least)) + 192, 0, 255).astype(np.uint8)
        most = 127 << (bits - 8)
        codes = np.rint(rows / _step_sizes(steps, bits)[:, None]).clip(-most, most)
        return cls.decoded(SparseTensor.of(codes.reshape(tensor.shape)), steps, bits)

    @classmethod
    def decoded(cls, codes: SparseTensor, steps: np.ndarray, bits: int) -> "RoundedTensor":
        values = codes.values * np.repeat(_step_sizes(steps, bits), codes.row_counts())
        return cls(codes.shape, codes.positions, values, steps, bits)

    def codes(self) -> np.ndarray:
        sizes = np.repeat(_step_sizes(self.steps, self.bits), self.row_counts())
        return np.rint(self.values / sizes).astype(np.int16)


def _step_sizes(steps: np.ndarray, bits: int) -> np.ndarray:
    # A table and exact scaling, since libraries round a power differently.
    quarters = np.array([1, 1.1892071, 1.4142135, 1.6817929], np.float32)
    return np.ldexp(quarters[steps % 4], steps.astype(np.int32) // 4 - 48 - (bits - 8))
