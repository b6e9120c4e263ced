"""The weights of a layer: a row for each output plane, a column for each shifted input plane."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True)
class SparseMatrix:
    """Within a row, entries are in the order of their columns."""

    height: int
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(
        cls, height: int, rows: np.ndarray, columns: np.ndarray, values: object
    ) -> "SparseMatrix":
        values = np.broadcast_to(np.asarray(values, np.float32), rows.shape)
        return cls(height, rows.astype(np.int32), columns.astype(np.int32), values)

    def select_rows(self, index: np.ndarray) -> "SparseMatrix":
        """`index` names no row twice; -1 is a row of zeros."""
        place = np.full(self.height + 1, -1, np.int32)
        place[index] = np.arange(len(index))
        rows = place[self.rows]
        kept = rows >= 0
        return SparseMatrix(len(index), rows[kept], self.columns[kept], self.values[kept])

    def without_columns(self, dropped: np.ndarray) -> "SparseMatrix":
        kept = ~dropped[self.columns]
        return SparseMatrix(self.height, self.rows[kept], self.columns[kept], self.values[kept])

    def scaled(self, scale: np.ndarray) -> "SparseMatrix":
        return SparseMatrix(self.height, self.rows, self.columns, self.values * scale[self.rows])

    def plus(self, other: "SparseMatrix", first_column: int) -> "SparseMatrix":
        return SparseMatrix(
            self.height,
            np.concatenate([self.rows, other.rows]),
            np.concatenate([self.columns, other.columns + first_column]),
            np.concatenate([self.values, other.values]),
        )

    def in_groups(self, size: int) -> "SparseMatrix":
        """Row after row, each filled out with zeros to a multiple of `size` entries."""
        counts = self.row_counts
        if size == 1 and not (self.rows[1:] < self.rows[:-1]).any():
            return self
        spare, order = -counts % size, np.argsort(self.rows, kind="stable")
        ends = np.cumsum(counts).repeat(spare)
        columns, values = self.columns.take(order), self.values.take(order)
        rows = np.arange(self.height, dtype=np.int32).repeat(counts + spare)
        columns, values = np.insert(columns, ends, columns[ends - 1]), np.insert(values, ends, 0)
        return SparseMatrix(self.height, rows, columns, values)

    @cached_property
    def row_counts(self) -> np.ndarray:
        return np.bincount(self.rows, minlength=self.height)

    @cached_property
    def used_columns(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.columns))


@dataclass(frozen=True)
class DenseMatrix:
    values: np.ndarray

    def select_rows(self, index: np.ndarray) -> Self:
        return replace(self, values=self.values[index] * (index >= 0)[:, None])

    def without_columns(self, dropped: np.ndarray) -> Self:
        return replace(self, values=self.values * ~dropped)

    def scaled(self, scale: np.ndarray) -> Self:
        return replace(self, values=self.values * scale[:, None])

    @cached_property
    def row_counts(self) -> np.ndarray:
        return np.count_nonzero(self.values, axis=1)

    @cached_property
    def used_columns(self) -> np.ndarray:
        return np.flatnonzero(self.values.any(0))


@dataclass(frozen=True)
class CodedMatrix(DenseMatrix):
    """The values are int8, and count their row's `steps`. Each pixel's inputs are rounded to
    whole numbers up to `largest`, and are `signed` unless they cannot be negative."""

    steps: np.ndarray
    largest: int
    signed: bool

    def select_rows(self, index: np.ndarray) -> Self:
        return replace(super().select_rows(index), steps=self.steps[index])

    def scaled(self, scale: np.ndarray) -> Self:
        return replace(self, steps=self.steps * scale)


@dataclass(frozen=True)
class WindowMatrix(DenseMatrix):
    """A depthwise layer. A row's `sources` are the columns that hold its input's phases. `window`
    has, for each of its values, the source and how far down and across that is read."""

    sources: np.ndarray
    window: tuple[tuple[int, int, int], ...]

    def select_rows(self, index: np.ndarray) -> Self:
        return replace(super().select_rows(index), sources=self.sources[index])

    def without_columns(self, dropped: np.ndarray) -> Self:
        return replace(self, values=self.values * ~dropped[self.columns])

    @property
    def columns(self) -> np.ndarray:
        """Of each value."""
        return self.sources[:, [source for source, _, _ in self.window]]

    @cached_property
    def used_columns(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.sources.ravel()))


Matrix = SparseMatrix | DenseMatrix
