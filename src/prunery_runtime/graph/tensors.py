"""Tensors held as their non-zero entries."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# Four steps to an octave. Small whole factors keep a code times its step exact, in integers too.
STEP_FACTORS = (16, 19, 23, 27)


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

    A byte b of `steps` stands for the 8-bit step STEP_FACTORS[b % 4] * 2^(b // 4 - 52). A 16-bit
    step is a 256th of that.
    """

    steps: np.ndarray
    bits: int

    @classmethod
    def rounding(cls, tensor: np.ndarray, bits: int) -> "RoundedTensor":
        rows = tensor.reshape(len(tensor), -1)
        least = np.abs(rows).max(1) / 127
        sizes = _step_sizes(np.arange(256), 8)
        steps = np.searchsorted(sizes, least).clip(max=255).astype(np.uint8)
        most = 127 << (bits - 8)
        codes = np.rint(rows / _step_sizes(steps, bits)[:, None]).clip(-most, most)
        return cls.decoded(SparseTensor.of(codes.reshape(tensor.shape)), steps, bits)

    @classmethod
    def decoded(cls, codes: SparseTensor, steps: np.ndarray, bits: int) -> "RoundedTensor":
        values = codes.values * np.repeat(_step_sizes(steps, bits), codes.row_counts())
        return cls(codes.shape, codes.positions, values, steps, bits)

    def step_sizes(self) -> np.ndarray:
        return _step_sizes(self.steps, self.bits)

    def codes(self) -> np.ndarray:
        sizes = np.repeat(self.step_sizes(), self.row_counts())
        return np.rint(self.values / sizes).astype(np.int16)


def _step_sizes(steps: np.ndarray, bits: int) -> np.ndarray:
    factors = np.array(STEP_FACTORS, np.float32)[steps % 4]
    return np.ldexp(factors, steps.astype(np.int32) // 4 - 52 - (bits - 8))
