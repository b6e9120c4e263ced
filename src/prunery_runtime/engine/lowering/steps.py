"""What the engine runs: steps that each write some planes from others.

Planes are numbers here, and get their addresses later. So choosing, shuffling or concatenating
channels moves no data, and a single channel can be dropped or overwritten in place.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from prunery_runtime.engine.lowering.geometry import INT16, Geometry
from prunery_runtime.engine.lowering.matrices import Matrix, SparseMatrix, WindowMatrix

# The plane of zeros, in every geometry.
ZERO = 0
# The exponent of a range that is not known.
UNKNOWN = -128


def tally(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each plane once, and how often it is there. np.unique's first call takes 50 ms of imports."""
    ordered = np.sort(planes)
    firsts = np.flatnonzero(np.diff(ordered, prepend=-1))
    return ordered[firsts], np.diff(firsts, append=len(ordered))


@dataclass(frozen=True)
class Step:
    name: str
    geometry: Geometry
    out: np.ndarray

    @property
    def kernel(self) -> str:
        return type(self).__name__.lower()

    def reads(self) -> np.ndarray:
        """Every plane read; one that `overwritable` names is here once for each reading."""
        return self.out[:0]

    def overwritable(self) -> np.ndarray | None:
        """For each row, a plane that it reads only at the position that it writes."""
        return None

    def select(self, rows: np.ndarray) -> Self:
        return self

    def reading(self, moved: np.ndarray) -> Self:
        """The same step, with `moved[n]` in place of each plane n that it reads."""
        return self


@dataclass(frozen=True)
class Input(Step):
    """The planes that the caller fills."""


@dataclass(frozen=True)
class Constant(Step):
    pixels: np.ndarray


@dataclass(frozen=True)
class Sums(Step):
    """out = clip(bias + max(residual, floor) + matrix @ shifted planes, low, high)

    `exponents` gives the range that each row needs for everything that it adds up. Where two
    layers have become one, the second's columns start at `seam`. A `function` takes the clip's
    place.
    """

    matrix: Matrix
    planes: np.ndarray
    shifts: np.ndarray
    bias: np.ndarray
    residual: np.ndarray
    floor: np.ndarray
    exponents: np.ndarray
    low: float = -np.inf
    high: float = np.inf
    seam: int = 0
    function: str | None = None

    @property
    def kernel(self) -> str:
        if isinstance(self.matrix, SparseMatrix):
            return "sparse"
        if isinstance(self.matrix, WindowMatrix):
            return "depthwise"
        if self.geometry.number == INT16:
            return "dot"
        return "linear" if self.geometry.height == self.geometry.width == 1 else "dense"

    def reads(self) -> np.ndarray:
        return np.concatenate([self.planes[self.matrix.used_columns], self.residual])

    def reading(self, moved: np.ndarray) -> Self:
        return replace(self, planes=moved[self.planes], residual=moved[self.residual])

    def overwritable(self) -> np.ndarray:
        return self.residual

    def select(self, rows: np.ndarray) -> Self:
        """-1 is a row of zeros."""
        return replace(
            self,
            out=np.append(self.out, ZERO)[rows],
            matrix=self.matrix.select_rows(rows),
            bias=np.append(self.bias, np.float32(0))[rows],
            residual=np.append(self.residual, ZERO)[rows],
            floor=np.append(self.floor, np.float32(-np.inf))[rows],
            exponents=np.append(self.exponents, UNKNOWN)[rows],
        )


@dataclass(frozen=True)
class Elementwise(Step):
    """Computed in float32, whatever the `numbers` of its operands. One that is `spread` is a
    single pixel, used at every position."""

    kind: str
    operands: tuple[np.ndarray, ...]
    spread: tuple[bool, ...]
    numbers: tuple[np.dtype, ...]
    parameters: tuple[float, ...] = ()

    def reads(self) -> np.ndarray:
        return np.concatenate(self.operands)

    def reading(self, moved: np.ndarray) -> Self:
        return replace(self, operands=tuple(moved[each] for each in self.operands))

    def overwritable(self) -> np.ndarray | None:
        whole = self.spread.index(False)
        return self.operands[whole] if self.numbers[whole] == self.geometry.number else None

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, out=self.out[rows], operands=tuple(o[rows] for o in self.operands))


@dataclass(frozen=True)
class FromPlanes(Step):
    """Each row reads one plane of another geometry, starting `origin` values into it."""

    source: np.ndarray
    source_geometry: Geometry
    origin: np.ndarray

    def reads(self) -> np.ndarray:
        return self.source

    def reading(self, moved: np.ndarray) -> Self:
        return replace(self, source=moved[self.source])

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, out=self.out[rows], source=self.source[rows], origin=self.origin[rows])


@dataclass(frozen=True)
class Strided(FromPlanes):
    """The largest value in each window. With a window of one, a strided copy."""

    stride: tuple[int, int]
    window: tuple[int, int] = (1, 1)


@dataclass(frozen=True)
class Mean(FromPlanes):
    pass


@dataclass(frozen=True)
class Resample(FromPlanes):
    """Any separable map of pixels, a pixel at a time. One that reads nothing is `fill`."""

    row_weights: np.ndarray
    column_weights: np.ndarray
    takes_max: bool = False
    fill: float = 0.0


@dataclass(frozen=True)
class Regrid(FromPlanes):
    """The same pixels, in rows of another length."""


@dataclass(frozen=True)
class Interleave(FromPlanes):
    """One image's pixels, into their places among those of the others."""


@dataclass(frozen=True)
class Attention(Step):
    """On planes of one row, whose pixels are the tokens."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    heads: int
    scale: float

    def reads(self) -> np.ndarray:
        return np.concatenate([self.query, self.key, self.value])


@dataclass
class Lowered:
    """From the input to the step that writes the output.

    An int16 model has `scales`: for each plane, the value that a stored 1 stands for.
    """

    steps: list[Step] = field(default_factory=list)
    plane_count: int = 1
    scales: np.ndarray | None = None
