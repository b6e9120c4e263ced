"""The values that lowering passes from node to node, and the steps that make them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prunery_runtime.engine.lowering.geometry import FLOAT32, Geometry, choose_geometries
from prunery_runtime.engine.lowering.matrices import Matrix, SparseMatrix
from prunery_runtime.engine.lowering.steps import (
    UNKNOWN,
    ZERO,
    Constant,
    Elementwise,
    FromPlanes,
    Lowered,
    Resample,
    Step,
    Strided,
    Sums,
)
from prunery_runtime.errors import ModelFileError
from prunery_runtime.graph.graph import Graph

MAX_PLANES = 1 << 23
MAX_STEPS = 50_000
MAX_DERIVED_VALUES = 1 << 25
WIDEST_VECTOR_STRIDE = 4
_NOTHING = np.zeros(0, int)


@dataclass(frozen=True)
class Planes:
    ids: np.ndarray
    geometry: Geometry
    non_negative: bool = False

    def take(self, index: Any) -> "Planes":
        return replace(self, ids=self.ids[index])


# A Sums step that has not been emitted can still absorb a scale, an add or a clip.
Value = Planes | Sums


class Emitter:
    """`name`, `geometry` and `exponents` are those of the node that is being lowered."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.lowered = graph, Lowered()
        self.geometries = {(1, 1): Geometry(1, 1, 1)} | choose_geometries(graph)
        self.name, self.geometry = "input", self.geometries[1, 1]
        self.exponents: np.ndarray | None = None
        # The int16 convolutions that are finished before they are added to anything.
        self.apart: set[int] = set()
        # Whether the node takes 8-bit inputs, and whether it is an activation that ends a sum.
        self.takes_bytes = self.fused = False
        # Planes that several nodes may need, such as a conversion, by what they were made from.
        self.made: dict[tuple[object, ...], Planes] = {}
        self._derived = 0

    def spend(self, values: int) -> None:
        """Account for table entries that the file does not hold, before making them."""
        self._derived += values
        if self._derived > MAX_DERIVED_VALUES:
            raise ModelFileError(
                f"its windows, joins and stored maps have over {MAX_DERIVED_VALUES:,} taps in all"
            )

    def emit(self, step: Step, non_negative: bool = False) -> Planes:
        lowered, first = self.lowered, self.lowered.plane_count
        lowered.plane_count += len(step.out)
        if lowered.plane_count > MAX_PLANES or len(lowered.steps) > MAX_STEPS:
            raise ModelFileError(f"it needs over {MAX_PLANES:,} planes or {MAX_STEPS:,} steps")
        lowered.steps.append(replace(step, out=np.arange(first, lowered.plane_count)))
        return Planes(lowered.steps[-1].out, step.geometry, non_negative)

    def planes(self, value: Value) -> Planes:
        if isinstance(value, Planes):
            return value
        # A row that comes to zero needs no plane.
        idle = (value.matrix.row_counts == 0) & (value.residual == ZERO)
        idle &= (np.clip(value.bias, value.low, value.high) == 0) & (value.function is None)
        planes = self.emit(value, min(value.low, value.high) >= 0)
        return replace(planes, ids=np.where(idle, ZERO, planes.ids))

    def constant(self, pixels: np.ndarray) -> Planes:
        geometry = self.geometry.of(FLOAT32)
        self.spend(len(pixels) * geometry.length)
        return self.emit(Constant(self.name, geometry, np.arange(len(pixels)), pixels))

    def converted(self, value: Value, number: np.dtype) -> Value:
        if value.geometry.number == number:
            return value
        x = self.planes(value)
        key = (x.ids.tobytes(), x.geometry)
        if key not in self.made:
            copy = self.elementwise("copy", x, number=number)
            self.made[key] = replace(copy, non_negative=x.non_negative)
        return self.made[key]

    def planes_of(self, value: Value, number: np.dtype | None = None) -> Planes:
        """In the node's own type of number, unless another is named."""
        return self.planes(self.converted(value, number or self.geometry.number))

    def _row_exponents(self, count: int) -> np.ndarray:
        known = self.exponents is not None and len(self.exponents) == count
        return np.full(count, self.exponents if known else UNKNOWN)

    def weighted(
        self, geometry: Geometry, matrix: Matrix, planes: np.ndarray, shifts: Any, bias: np.ndarray
    ) -> Sums:
        if (planes == ZERO).any():
            matrix = matrix.without_columns(planes == ZERO)
        none, floor = np.full(len(bias), ZERO), np.full(len(bias), -np.inf, np.float32)
        shifts, bias = np.broadcast_to(shifts, planes.shape), bias.astype(np.float32)
        exponents = self._row_exponents(len(bias))
        return Sums(self.name, geometry, none, matrix, planes, shifts, bias, none, floor, exponents)

    def mix(
        self, x: Planes, height: int, rows: np.ndarray, columns: np.ndarray, weights: Any
    ) -> Sums:
        """Weighted sums of channels, position by position."""
        matrix = SparseMatrix.of(height, rows, columns, weights)
        return self.weighted(x.geometry, matrix, x.ids, 0, np.zeros(height))

    def open_sums(self, value: Value) -> Sums:
        if isinstance(value, Sums):
            own = self._row_exponents(len(value.out))
            return replace(value, exponents=np.maximum(value.exponents, own))
        return replace(self.mix(value, len(value.ids), _NOTHING, _NOTHING, 0), residual=value.ids)

    def scaled(self, value: Value, scale: np.ndarray, shift: np.ndarray) -> Sums:
        sums = self.open_sums(value)
        if (scale != 1).any():
            sums = self._without_residual(sums)
            exponents = self._row_exponents(len(scale))
            sums = replace(sums, matrix=sums.matrix.scaled(scale), exponents=exponents)
        return replace(sums, bias=sums.bias * scale + shift)

    def added(self, left: Value, right: Value) -> Sums:
        """Two sparse layers become one; otherwise one side is the other's residual."""
        # The depthwise kernel takes no residual.
        left, right = (
            self.planes(each) if isinstance(each, Sums) and each.kernel == "depthwise" else each
            for each in (left, right)
        )
        first, second = (left, right) if isinstance(left, Sums) else (right, left)
        first = self.open_sums(first)
        if isinstance(second, Planes) or not _both_sparse(first, second):
            residual = self.planes(second).ids
            return replace(self._without_residual(first), residual=residual)
        first = self._without_residual(first)
        return replace(
            second,
            name=first.name
            if len(first.matrix.values) > len(second.matrix.values)
            else second.name,
            matrix=second.matrix.plus(first.matrix, len(second.planes)),  # type: ignore[union-attr, arg-type]
            planes=np.concatenate([second.planes, first.planes]),
            shifts=np.concatenate([second.shifts, first.shifts]),
            bias=first.bias + second.bias,
            exponents=np.maximum(first.exponents, second.exponents),
            seam=len(second.planes),
        )

    def _without_residual(self, sums: Sums) -> Sums:
        if (sums.residual == ZERO).all():
            return sums
        each = np.arange(len(sums.out))
        if not isinstance(sums.matrix, SparseMatrix):
            return self.mix(self.planes(sums), len(each), each, each, 1)
        copy = self.mix(Planes(sums.residual, sums.geometry), len(each), each, each, 1)
        return self.added(copy, replace(sums, residual=copy.residual))

    def elementwise(
        self, kind: str, *operands: Planes, parameters: Any = (), number: np.dtype | None = None
    ) -> Planes:
        geometries = [each.geometry.of(number or self.geometry.number) for each in operands]
        geometry = max(geometries, key=lambda g: g.height * g.width)
        ids = tuple(each.ids for each in operands)
        spread = tuple(each != geometry for each in geometries)
        numbers = tuple(each.geometry.number for each in operands)
        step = Elementwise(self.name, geometry, ids[0], kind, ids, spread, numbers, (*parameters,))
        return self.emit(step, kind == "mul" and all(each.non_negative for each in operands))

    def moved(
        self, kind: type[FromPlanes], x: Planes, geometry: Geometry, origin: Any, *rest: Any
    ) -> Planes:
        origins = np.broadcast_to(origin, x.ids.shape)
        step = kind(self.name, geometry, x.ids, x.ids, x.geometry, origins, *rest)
        return self.emit(step, x.non_negative)

    def resampled(
        self, x: Planes, geometry: Geometry, rows: np.ndarray, columns: np.ndarray, *how: Any
    ) -> Planes:
        self.spend(
            max(int(np.count_nonzero(rows) * np.count_nonzero(columns)), rows.size, columns.size)
        )
        return self.moved(Resample, x, geometry, 0, rows, columns, *how)

    def sampled(
        self,
        x: Planes,
        geometry: Geometry,
        rows: np.ndarray,
        columns: np.ndarray,
        fill: float = 0.0,
    ) -> Planes:
        """Rows and columns by index, as a vector copy if they are evenly spaced."""
        strides = (_even_stride(rows), _even_stride(columns))
        if min(strides) > 0 and strides[1] <= WIDEST_VECTOR_STRIDE and not geometry.packed:
            return self.moved(
                Strided, x, geometry, rows[0] * x.geometry.pitch + columns[0], strides
            )
        picks = (
            rows[:, None] == np.arange(x.geometry.height),
            columns[:, None] == np.arange(x.geometry.width),
        )
        planes = self.resampled(x, geometry, *picks, False, fill)
        return replace(planes, non_negative=x.non_negative and fill >= 0)


def _both_sparse(*sums: Sums) -> bool:
    return all(isinstance(each.matrix, SparseMatrix) for each in sums)


def _even_stride(index: np.ndarray) -> int:
    steps = np.diff(index) if len(index) > 1 else np.ones(1, int)
    return int(steps[0]) if index.min() >= 0 and (steps == steps[0]).all() else 0
