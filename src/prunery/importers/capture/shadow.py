"""Where each element of a torch tensor comes from in the graph.

Beside each storage lies a shadow that holds, for every element, a code for the node and the
place in that node's output. A view of the tensor is the same view of its shadow, and an
operation that only moves data moves the codes too. So slices, reshapes, permutes, shuffles
and concatenations need no rules: their net effect is read off when something computes.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from prunery_runtime.graph.checks import MAX_SIDE
from prunery_runtime.graph.graph import Graph, Node

# Two images are traced, so that anything which mixes them is seen.
IMAGES = 2
# A code is (node + 1) * NODE + flat index. Codes are doubles, which every torch operation moves.
NODE = 1 << 32
ZERO, FOREIGN = 0.0, -1.0
# A map that is put together from more parts than this would be far too slow to serve.
_MOST_PARTS = 64
_NCHW = dict(enumerate(("batch", "channels", "rows", "columns")))


class Untraceable(Exception):
    """The operation, or this use of it, has no equivalent in the graph."""

    cure = "Rewrite that step with the operations that docs/models.md lists, or take another model."


class Windowed(Untraceable):
    cure = "Take a CNN, or a transformer that attends over the whole image: ViT, DeiT or DINOv2."

    def __init__(self) -> None:
        super().__init__("it cuts the image into windows, as Swin and MobileViT do")


class Rearranged(Untraceable):
    cure = "Keep the batch, the channels and the pixels on axes of their own."


class Branching(Untraceable):
    cure = "Compute both ways and choose between them with torch.where."


@dataclass(frozen=True)
class Layout:
    """How a tensor's axes line up with batch, channels, height and width."""

    shape: tuple[int, ...]
    batch: int
    channels: tuple[int, ...]
    space: tuple[int, ...]
    size: tuple[int, int]

    @property
    def order(self) -> list[int]:
        return [self.batch, *self.channels, *self.space]

    def to_image(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.shape).permute(self.order).reshape(IMAGES, -1, *self.size)

    def from_image(self, image: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        permuted = image.reshape([(shape or self.shape)[axis] for axis in self.order])
        return permuted.permute(np.argsort(self.order).tolist())


class Shadows:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.storages = WeakIdKeyDictionary()
        self.derived: dict[tuple[object, ...], int] = {}

    def follows(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage() in self.storages

    def read(self, tensor: Tensor) -> Tensor:
        if not self.follows(tensor):
            return torch.where(tensor.cpu() == 0, ZERO, FOREIGN).double()
        return self._view(self.storages[tensor.untyped_storage()], tensor)

    def write(self, tensor: Tensor, codes: Tensor, *, fresh: bool = True) -> None:
        """Unless the tensor is `fresh`, the rest of its storage is noted as it stands."""
        storage = tensor.untyped_storage()
        if storage not in self.storages:
            length = storage.nbytes() // tensor.element_size()
            rest = None if fresh else self.read(tensor.as_strided((length,), (1,), 0))
            self.storages[storage] = (
                torch.empty(length, dtype=torch.double) if rest is None else rest
            )
        self._view(self.storages[storage], tensor).copy_(codes)

    @staticmethod
    def _view(shadow: Tensor, tensor: Tensor) -> Tensor:
        return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def codes(self, node: int) -> Tensor:
        shape = (IMAGES, *self.graph.nodes[node].shape)
        first = (node + 1) * NODE
        return torch.arange(first, first + math.prod(shape), dtype=torch.double).view(shape)

    def node(self, codes: Tensor) -> int:
        """The node whose output is this NCHW tensor, adding what it takes to arrange one."""
        if codes.ndim != 4 or len(codes) != IMAGES:
            raise Rearranged("its first two axes are not the batch and the channels")
        whole = int(codes[0, 0, 0, 0]) // NODE - 1
        if (
            whole >= 0
            and self.graph.nodes[whole].shape == codes.shape[1:]
            and torch.equal(codes, self.codes(whole))
        ):
            return whole
        left = codes.numpy().astype(np.int64)
        parts: list[int] = []
        while left.any() or not parts:
            if len(parts) == _MOST_PARTS:
                raise Untraceable("it rearranges pixels other than by whole rows and columns")
            if left.min() < 0 or not left[0].any():
                raise Untraceable("its input is a patchwork of features and constants")
            taken = self._one_source_each(left[0])
            parts.append(self._arrange(left * taken))
            left = left * ~taken
        return functools.reduce(functools.partial(self.graph.binary, "add"), parts)

    def _one_source_each(self, codes: np.ndarray) -> np.ndarray:
        """In each channel, a grid of pixels that come from a single channel of a single node.

        Maps that are joined along their height or width are each padded with zeros, and added.
        """
        planes = np.array([1, *(math.prod(node.shape[1:]) for node in self.graph.nodes)])
        source = codes - codes % NODE % planes[codes // NODE]
        taken = (source == source.max((1, 2), keepdims=True)) & (codes > 0)
        first_row = taken[np.arange(len(taken)), taken.any(2).argmax(1)]
        return taken & (taken == first_row[:, None]).all(2, keepdims=True)

    def look_up(self, codes: Tensor, outputs: list[Tensor]) -> Tensor:
        """The values that these codes stand for, given each node's output."""
        origins, values = codes.long() // NODE, torch.zeros(codes.shape)
        for origin in origins[origins > 0].unique().tolist():
            output = outputs[origin - 1].expand(IMAGES, -1, -1, -1).flatten()
            values[origins == origin] = output[codes[origins == origin].long() % NODE]
        return values

    def _arrange(self, codes: np.ndarray) -> int:
        origins = codes[0].max((1, 2)) // NODE - 1
        index = np.full(len(origins), -1)
        inputs: list[int] = []
        for origin in dict.fromkeys(origins[origins >= 0].tolist()):
            shape = self.graph.nodes[origin].shape
            (members,) = np.nonzero(origins == origin)
            first, second = codes[:, members]
            flat = np.where(first > 0, first - (origin + 1) * NODE, -1)
            same_way = np.array_equal(second, first + (first > 0) * math.prod(shape))
            if not same_way or flat.max() >= math.prod(shape):
                raise Untraceable("it mixes the images of a batch")
            for source, chosen, channels in self._sources(origin, flat):
                offset = sum(self.graph.nodes[each].shape[0] for each in inputs)
                index[members[chosen]] = offset + channels
                inputs.append(source)
        return self.graph.gather(inputs, index)

    def _sources(self, origin: int, flat: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Nodes of the right size, with which of the wanted channels each gives, and from where."""
        _, height, width = self.graph.nodes[origin].shape
        if flat.shape[1:] == (1, 1) and np.ptp(flat % (height * width)):
            flattened = self._once(Node("flatten", (origin,)))
            return [(flattened, np.arange(len(flat)), flat.ravel())]
        channels = flat.max((1, 2)) // (height * width)
        pixels = np.where(flat >= 0, flat - channels[:, None, None] * height * width, -1)
        sources, left = [], np.arange(len(flat))
        while len(left):
            pattern = pixels[left[0]]
            alike = (pixels[left] == pattern).all((1, 2))
            sources.append((self._picked(origin, pattern), left[alike], channels[left[alike]]))
            left = left[~alike]
        return sources

    def _picked(self, source: int, pattern: np.ndarray) -> int:
        """Every channel's pixels by flat index; -1 is zero."""
        width = self.graph.nodes[source].shape[2]
        rows, columns = pattern.max(1) // width, np.fmod(pattern.max(0), width)
        inside = (rows[:, None] >= 0) & (columns >= 0)
        if np.array_equal(pattern, np.where(inside, rows[:, None] * width + columns, -1)):
            return self.sample(source, rows, columns)
        # Any other order is picked from one line: the rows and columns that it uses, end to end.
        used = pattern >= 0
        rows, row = np.unique(pattern[used] // width, return_inverse=True)
        columns, column = np.unique(pattern[used] % width, return_inverse=True)
        if max(pattern.size, len(rows) * len(columns)) > MAX_SIDE:
            raise Untraceable(
                f"it reorders over {MAX_SIDE:,} pixels other than by whole rows and columns"
            )
        places = np.full(pattern.shape, -1)
        places[used] = row * len(columns) + column
        line = self._regridded(self.sample(source, rows, columns), 1, len(rows) * len(columns))
        return self._regridded(self.sample(line, np.zeros(1, int), places.ravel()), *pattern.shape)

    def _regridded(self, source: int, *size: int) -> int:
        same = self.graph.nodes[source].shape[1:] == size
        return source if same else self._once(Node("regrid", (source,), {"size": list(size)}))

    def sample(self, source: int, rows: np.ndarray, columns: np.ndarray, fill: float = 0.0) -> int:
        _, height, width = self.graph.nodes[source].shape
        if np.array_equal(rows, np.arange(height)) and np.array_equal(columns, np.arange(width)):
            return source
        tensors = {"rows": rows.astype(np.int32), "columns": columns.astype(np.int32)}
        return self._once(Node("sample", (source,), {"fill": fill}, tensors))

    def _once(self, node: Node) -> int:
        key = (node.op, node.inputs, str(node.attrs), *(t.tobytes() for t in node.tensors.values()))
        if key not in self.derived:
            self.derived[key] = self.graph.add(node)
        return self.derived[key]

    def layout(self, *operands: Tensor) -> Layout:
        """Tell the axes apart by what changes along each. An idle axis counts as channels, and so
        does one along which nodes are joined, unless the rest is plainly NCHW.
        """
        shape = tuple(torch.broadcast_shapes(*(codes.shape for codes in operands)))
        if len(shape) == 2 and shape[0] == IMAGES:
            return Layout(shape, 0, (1,), (), (1, 1))
        roles: dict[int, str] = {}
        joined: set[int] = set()
        size = [1, 1]
        for codes in operands:
            codes = codes[(None,) * (len(shape) - codes.ndim)]
            point = [int(i) for i in np.unravel_index(int(codes.argmax()), codes.shape)]
            for axis in range(len(shape)):
                line = codes.movedim(axis, -1)[tuple(point[:axis] + point[axis + 1 :])]
                role, grid = self.role(line)
                if role == "pixels" and "pixels" in map(roles.get, range(axis)):
                    # Patches of one channel: the pixels within each are its features.
                    role = "channels"
                if role == "joined":
                    joined.add(axis)
                elif role and roles.setdefault(axis, role) != role:
                    raise Untraceable(
                        "its inputs have their pixels or channels in different orders"
                    )
                if role in ("rows", "columns"):
                    size[role == "columns"] = shape[axis]
                elif role == "pixels":
                    size = list(grid)
        if len(shape) == 4 and roles.items() <= _NCHW.items() and shape[0] == IMAGES:
            return Layout(shape, 0, (1,), (2, 3), (shape[2], shape[3]))
        if any(roles.get(axis, "channels") != "channels" for axis in joined):
            raise Untraceable("its inputs have their pixels or channels in different orders")
        space = tuple(a for r in ("pixels", "rows", "columns") for a in roles if roles[a] == r)
        batch = [axis for axis, role in roles.items() if role == "batch"]
        pixels = math.prod(shape[axis] for axis in space)
        if len(batch) == 1 and shape[batch[0]] > IMAGES and space:
            raise Windowed
        if len(batch) != 1 or shape[batch[0]] != IMAGES or pixels != math.prod(size):
            raise Rearranged(
                "its input is neither a feature map, nor tokens, nor a row for each image"
            )
        channels = tuple(axis for axis in range(len(shape)) if axis not in (*batch, *space))
        return Layout(shape, batch[0], channels, space, (size[0], size[1]))

    def holds_heads(self, tensor: Tensor) -> bool:
        """Whether each image's heads stand in the batch, as nn.MultiheadAttention has them."""
        if not self.follows(tensor) or tensor.ndim != 3 or len(tensor) % IMAGES:
            return False
        line = self.read(tensor)[:, 0, 0].view(IMAGES, -1)
        return (self.role(line[:, 0])[0], self.role(line[0])[0]) == ("batch", "channels")

    def are_channels(self, tensor: Tensor, *axes: int) -> bool:
        codes = self.read(tensor)
        lines = (codes.movedim(axis, -1)[(0,) * (codes.ndim - 1)] for axis in axes)
        return all(self.role(line)[0] == "channels" for line in lines)

    def role(self, line: Tensor) -> tuple[str, tuple[int, ...]]:
        codes = line.numpy().astype(np.int64)
        codes = codes[codes > 0]
        if len(codes) == 0:
            return "", ()
        origins, flat = np.divmod(codes, NODE)
        if np.ptp(origins):
            return "joined", ()
        shape = self.graph.nodes[origins[0] - 1].shape
        places = np.unravel_index(flat, (IMAGES, *shape))
        batch, channel, rows, columns = (len(np.unique(each)) for each in places)
        if batch > 1 or channel > 1:
            return "batch" if batch > 1 else "channels", ()
        if rows > 1 and columns > 1:
            # One pixel of each patch makes a smaller grid than the map's.
            return "pixels", (rows, columns) if rows * columns == len(line) else shape[1:]
        return "rows" if rows > 1 else "columns" if columns > 1 else "", ()
