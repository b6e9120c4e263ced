"""One node, as the rule for its operation sees it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from prunery.importers.onnx.module import Stored, View
from prunery.importers.onnx.network import Network, Node, Shape
from prunery_runtime.errors import UnsupportedModelError


class Layer(NamedTuple):
    """`suffix` tells apart the layers of a node that takes several."""

    module: nn.Module
    view: View = "whole"
    suffix: str = ""


class Call:
    """A rule takes each attribute that it honours, and any that is left is refused.

    `shapes` are for one image. Stored operands train only if `learned`: before the first layer
    they are preprocessing.
    """

    def __init__(
        self, node: Node, network: Network, shapes: Mapping[str, Shape], learned: bool = False
    ) -> None:
        self.node, self.network, self.shapes, self.learned = node, network, shapes, learned
        self.untaken = dict(node.attrs)
        self.computed = [name for name in node.inputs if name in shapes]
        self.shape = max((shapes[name] for name in self.computed), key=len)
        self.result = network.shapes[node.outputs[0]]

    def layers(self, rule: "Rule") -> list[Layer]:
        try:
            layers = rule(self)
        except RuntimeError:
            self.refuse(f"takes values of shape {list(self.shape)} in a way")
        for name, value in self.untaken.items():
            self.refuse(f"has the attribute {name}={value!r}")
        return layers

    def refuse(self, cause: str) -> NoReturn:
        raise UnsupportedModelError(
            f"In {self.network.file.path}, the {self.node.op} at {self.node.name} {cause}, which "
            "prunery cannot import. Export the model without that, or give it in PyTorch."
        )

    def take(self, name: str, default: Any = None, place: int | None = None) -> Any:
        """An attribute, which later opsets may have made the input at `place`."""
        stored = None if place is None else self.stored(place)
        return self.untaken.pop(name, default) if stored is None else stored.tolist()

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        """An attribute of which we have only these values."""
        if (value := self.take(name, default)) not in (default, *others):
            self.refuse(f"has {name}={value!r}")
        return value

    def pass_over(self, *names: str) -> None:
        """For attributes that bear only on the result's shape, which ONNX Runtime has worked out,
        on precision, or on types, modes and outputs that are refused."""
        for name in names:
            self.untaken.pop(name, None)

    @property
    def elementwise_view(self) -> View:
        return "images" if len(self.shape) == 4 and self.shape[0] == 1 else "whole"

    def axis(self, axis: int) -> int:
        """The file's axis, behind the one that is added for the batch."""
        return axis % len(self.shape) + 1

    def stored(self, place: int) -> np.ndarray | None:
        name = self.node.inputs[place] if place < len(self.node.inputs) else ""
        if name and name not in self.network.stored:
            self.refuse(f"computes its input {name!r} from the image")
        return self.network.stored[name] if name else None

    def tensor(self, place: int, default: Tensor | None = None) -> Tensor:
        stored = self.stored(place)
        if stored is None:
            return self.refuse(f"lacks input {place + 1}") if default is None else default
        return torch.from_numpy(stored.astype(bool if stored.dtype == bool else np.float32))

    def operand(self, place: int, trains: bool = False) -> Any:
        """`...` for a computed input, or else the stored one, with as many axes as the result."""
        if self.node.inputs[place] in self.shapes:
            return ...
        value = self.tensor(place)
        value = value[(None,) * (len(self.result) - value.ndim)]
        for name in self.computed:
            # A file of a fixed batch may hold a copy for each image.
            ours, theirs = self.shapes[name], self.network.shapes[name]
            for axis in range(-len(ours), 0):
                if ours[axis] != theirs[axis] == value.shape[axis]:
                    value = value.narrow(axis, 0, ours[axis])
        learned = trains and self.learned and value.numel() > 1 and bool(value.any())
        return Stored(value[None].clone(), learned)


# A rule gives the layers to run in turn. The first of them reads the node's computed inputs.
Rule = Callable[[Call], list[Layer]]


def aligned(*values: Any) -> list[Any]:
    """ONNX broadcasts from the last axis, so missing axes go in behind the batch."""
    rank = max(each.ndim for each in values if isinstance(each, Tensor))
    return [
        each[:, *[None] * (rank - each.ndim)]
        if isinstance(each, Tensor) and each.ndim < rank
        else each
        for each in values
    ]
