"""What the rules for torch's operations share."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
from torch import Tensor, nn

from prunery.convert.shadow import Shadows, Untraceable
from prunery.graph.graph import Graph, Node

# An operation's arguments, under the names of its schema. The first is always `x`.
Call = SimpleNamespace


class Recorder:
    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self.graph, self.shadows = graph, Shadows(graph)
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}

    def stored(self, tensor: Tensor | None, default: np.ndarray | float = 0.0) -> np.ndarray:
        """A weight, or anything else that does not depend on the image."""
        if tensor is None:
            return np.asarray(default, np.float32)
        if self.shadows.follows(tensor):
            raise Untraceable("its weights depend on the image")
        return np.array(tensor.detach().cpu().float().numpy(), order="C")

    def parameters(self, weight: Tensor | None, *others: Tensor | None) -> tuple[str, ...]:
        """The names of these tensors, if they are all the model's own parameters."""
        present = [id(tensor) for tensor in (weight, *others) if tensor is not None]
        named = all(each in self._names for each in present)
        return tuple(self._names[each] for each in present) if named else ()

    def image(self, tensor: Tensor) -> int:
        """The node for a tensor whose axes are batch, channels and up to two more."""
        codes = self.shadows.read(tensor)
        return self.shadows.node(codes[(..., *[None] * (4 - codes.ndim))])

    def emit(self, node: Node) -> Tensor:
        return self.shadows.codes(self.graph.add(node))


# A rule adds nodes for one call, and returns the codes of its result.
Rule = Callable[[Recorder, Call], Tensor]
