"""What the rules for torch's operations share."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunery.importers.capture.shadow import FOREIGN, IMAGES, NODE, Shadows, Untraceable
from prunery.importers.models.surgery import weighted_layers
from prunery_runtime.graph.graph import Graph, Node

# An operation's arguments, under the names of its schema. The first is always `x`.
Arguments = SimpleNamespace


@dataclass(frozen=True)
class Scores:
    """An attention that has yet to meet its values. After the softmax, they `are_shares`."""

    query: int
    key: int
    heads: int
    scale: float
    are_shares: bool = False


class Recorder:
    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self.graph, self.shadows = graph, Shadows(graph)
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._scores: list[Scores] = []
        # The layer whose weight each stored tensor was computed from.
        self._origins = WeakIdKeyDictionary()
        for name, layer in weighted_layers(model).items():
            for parameter in layer.parameters():
                self._origins.setdefault(parameter.untyped_storage(), name)

    def origin(self, value: object) -> str:
        stored = isinstance(value, Tensor) and value.layout == torch.strided
        return self._origins.get(value.untyped_storage(), "") if stored else ""  # type: ignore[attr-defined]

    def note_origin(self, result: object, operands: list[object]) -> None:
        if isinstance(result, Tensor) and (
            name := next(filter(None, map(self.origin, operands)), "")
        ):
            self._origins.setdefault(result.untyped_storage(), name)

    def pending(self, scores: Scores, like: Tensor) -> Tensor:
        self._scores.append(scores)
        return self._score_codes(len(self._scores), like)

    @staticmethod
    def _score_codes(number: int, like: Tensor) -> Tensor:
        return -torch.arange(like.numel(), dtype=torch.double).view(like.shape) - number * NODE

    def holds_scores(self, value: object) -> bool:
        if not (isinstance(value, Tensor) and self.shadows.follows(value) and value.numel()):
            return False
        return bool(self.shadows.read(value)[(0,) * value.ndim] < FOREIGN)

    def scores_in(self, tensor: Tensor) -> Scores | None:
        """The scores that this tensor holds, if it holds all of them, in their own order."""
        if not self.holds_scores(tensor):
            return None
        codes = self.shadows.read(tensor)
        number = int(-codes.max()) // NODE
        scores = self._scores[number - 1]
        _, height, width = self.graph.nodes[scores.query].shape
        whole = codes.shape[-2:] == (height * width,) * 2
        whole = whole and codes.shape[:-2].numel() == IMAGES * scores.heads
        return scores if whole and torch.equal(codes, self._score_codes(number, codes)) else None

    def joinable(self, tensor: Tensor) -> Tensor:
        """Codes for a part of a concatenation, which may be stored, as coordinate channels are."""
        codes = self.shadows.read(tensor)
        if self.shadows.follows(tensor) or not codes.any() or tensor.ndim not in (2, 4):
            return codes
        if len(tensor) != IMAGES or not torch.equal(tensor[0], tensor[1]):
            return codes
        value = self.stored(tensor[0][(..., *[None] * (4 - tensor.ndim))])
        # A constant has no batch axis, and gets one by being added to zeros that have.
        rows, columns = (np.zeros(side, int) for side in value.shape[1:])
        plane = self.shadows.sample(0, rows, columns)
        zeros = self.graph.gather([plane], np.full(len(value), -1))
        constant = self.graph.constant(value)
        return self.shadows.codes(self.graph.binary("add", zeros, constant)).view(tensor.shape)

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
Rule = Callable[[Recorder, Arguments], Tensor]
