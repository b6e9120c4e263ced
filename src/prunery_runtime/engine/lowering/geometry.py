"""How a channel lies in memory.

A channel is one flat plane. Each row ends in zeros that also serve as the next row's left
border, and planes are a margin of zeros apart. A weight's kernel row and column are then just
a shift along the plane. Depthwise layers mask what comes from a neighbouring row, so planes that
only they read have rows without borders.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from prunery_runtime.engine.target import LINE
from prunery_runtime.graph.graph import Graph, Node

FLOAT32, INT16 = np.dtype(np.float32), np.dtype(np.int16)
Size = tuple[int, ...]
# The depthwise kernel slides its sums by at most the narrowest vector, and unrolls its taps.
_MOST_REACH, _MOST_TAPS, _MOST_STRIDE = 4, 81, 2


@dataclass(frozen=True)
class Geometry:
    """In pixels, of the type `number`. `packed` planes are the caller's layout, with no borders."""

    height: int
    width: int
    pitch: int
    margin: int = 0
    packed: bool = False
    number: np.dtype = FLOAT32
    # How many images lie side by side in each pixel.
    images: int = 1

    @property
    def cell(self) -> int:
        """The bytes of a pixel."""
        return self.images * self.number.itemsize

    @property
    def length(self) -> int:
        return self.height * self.pitch

    def of(self, number: np.dtype) -> "Geometry":
        return self if number == self.number else replace(self, number=number)

    @property
    def extent(self) -> int:
        """Bytes from the first pixel to the end of the last."""
        return (self.length - self.pitch + self.width) * self.cell

    def vectors(self, vector_bytes: int) -> int:
        return -(-self.extent // vector_bytes)

    @property
    def stride(self) -> int:
        """Bytes from one plane to the next."""
        size = self.cell
        if self.packed:
            return self.length * size
        # Whole vectors spill past the last row.
        spill = (self.length - self.pitch) * size + LINE * -(-self.width * size // LINE)
        lines = -(-max((self.length + self.margin) * size, spill) // LINE)
        # Neighbouring planes must not all fall in the same cache sets.
        return LINE * (lines + (lines % 4 == 0))

    def planes(self, pixels: np.ndarray, kind: np.dtype) -> np.ndarray:
        """Planes of these pixels as they lie in memory, in whole cache lines."""
        values = self.vectors(LINE) * LINE // self.number.itemsize
        planes = np.zeros((len(pixels), max(values, self.length * self.images)), kind)
        shape = (len(pixels), self.height, self.pitch, self.images)
        planes[:, : self.length * self.images].reshape(shape)[:, :, : self.width] = pixels[
            ..., None
        ]
        return planes[:, :values]

    def positions(self) -> np.ndarray:
        return (np.arange(self.height)[:, None] * self.pitch + np.arange(self.width)).ravel()


class Axis(NamedTuple):
    """A window along one axis, with its stride turned into phases.

    Tap k reads `input[phase[k]::stride]`, `offset[k]` away from the output's position.
    A tap that is not `live` only ever sees padding.
    """

    size: int
    outputs: int
    stride: int
    phase: np.ndarray
    offset: np.ndarray
    live: np.ndarray

    def length(self, phase: int | np.ndarray) -> int | np.ndarray:
        return -(-(self.size - phase) // self.stride)

    @property
    def before(self) -> int:
        return -int(self.offset.min(where=self.live, initial=0))

    @property
    def after(self) -> int:
        return int(self.offset.max(where=self.live, initial=0))


def window_axes(graph: Graph, node: Node) -> tuple[Axis, Axis]:
    kernel = node.attrs["kernel"] if node.op == "pool" else node.tensors["weight"].shape[2:]
    axes = []
    for a in (0, 1):
        size, outputs = graph.nodes[node.inputs[0]].shape[1 + a], node.shape[1 + a]
        stride, dilation = node.attrs["stride"][a], node.attrs.get("dilation", (1, 1))[a]
        offset, phase = np.divmod(
            np.arange(kernel[a]) * dilation - node.attrs["padding"][a], stride
        )
        live = (offset * stride + phase < size) & (offset + outputs > 0) & (phase < size)
        axes.append(Axis(size, outputs, stride, phase, offset, live))
    return axes[0], axes[1]


def reads_in_place(rows: Axis, columns: Axis) -> bool:
    return all(axis.stride == 1 and axis.size == axis.outputs for axis in (rows, columns))


def is_depthwise(graph: Graph, node: Node) -> bool:
    """Whether it is a convolution that suits the depthwise kernel."""
    if node.op != "conv" or node.attrs["groups"] == 1 or node.tensors["weight"].shape[1] > 1:
        return False
    rows, columns = window_axes(graph, node)
    return bool(
        1 < rows.live.sum() * columns.live.sum() <= _MOST_TAPS
        and max(columns.before, columns.after) <= _MOST_REACH
        and max(rows.stride, columns.stride) <= _MOST_STRIDE
        and columns.length(0) <= columns.outputs
    )


def margin_for(rows: Axis, columns: Axis, height: int, pitch: int) -> int:
    """The zeros that a window needs around a plane of this height."""
    last = (rows.outputs - 1 + rows.after) * pitch + columns.outputs + columns.after
    return max(rows.before * pitch + columns.before, last - height * pitch)


def choose_geometries(graph: Graph) -> dict[Size, Geometry]:
    """One geometry for each size, with borders wide enough for every window on it."""
    pitches = {node.shape[1:]: node.shape[2] for node in graph.nodes}
    borders = dict.fromkeys(pitches, 0)
    windows = []
    for node in graph.nodes:
        if node.op == "pool" and node.attrs["kind"] == "max":
            size = graph.nodes[node.inputs[0]].shape[1:]
            borders[size] = max(borders[size], *node.attrs["padding"])
            pitches[size] = max(pitches[size], size[1] + borders[size])
        elif node.op in ("conv", "pool"):
            rows, columns = window_axes(graph, node)
            size = node.shape[1:]
            needed = max(int(columns.length(0)) + columns.before, columns.outputs + columns.after)
            pitches[size] = max(pitches[size], 0 if is_depthwise(graph, node) else needed)
            windows += [(size, rows, columns)] if reads_in_place(rows, columns) else []
    margins = {size: border * (pitches[size] + 1) for size, border in borders.items()}
    for size, rows, columns in windows:
        margins[size] = max(margins[size], margin_for(rows, columns, size[0], pitches[size]))
    return {size: Geometry(size[0], size[1], pitches[size], margins[size]) for size in pitches}
