"""A tensor held as its non-zero entries, and its encoding in the model file."""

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
        positions = np.cumsum(gaps.astype(np.int64) + has_value)[has_value] - 1
        if len(positions) != len(values) or (len(values) and positions[-1] >= math.prod(shape)):
            raise ValueError("a sparse tensor's entries do not fit its shape")
        return cls(shape, positions.astype(np.int32), values)

    def gaps(self) -> np.ndarray:
        """The zeros before each value. The type's largest number skips that many, with no value."""
        zeros = np.diff(self.positions, prepend=-1) - 1
        options = []
        for kind in (np.uint8, np.uint16):
            skip = np.iinfo(kind).max
            places = np.cumsum(zeros // skip + 1) - 1
            gaps = np.full(places[-1] + 1 if len(places) else 0, skip, kind)
            gaps[places] = zeros % skip
            options.append(gaps)
        return min(options, key=lambda gaps: gaps.nbytes)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        dense = np.zeros(self.shape, dtype or self.values.dtype)
        dense.ravel()[self.positions] = self.values
        return dense
