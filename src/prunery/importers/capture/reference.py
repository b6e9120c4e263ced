"""Holding all that prunery makes of a model against the model itself."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from prunery.export.to_torch import to_torch
from prunery.importers.capture.capture import first_differing_layer
from prunery.importers.logit_error import TOLERANCE, logit_error
from prunery.importers.models.answers import answers
from prunery.importers.models.working_copy import copy_of
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import UnsupportedModelError
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile, encode_model
from prunery_runtime.graph.shrink import shrink

# How many times the model's own rounding error another order of the same sums may be off by.
_ROUNDING_ALLOWED = 5
Runner = Callable[[Graph, Tensor], Tensor]


def checked_shrink(
    model: nn.Module, graph: Graph, images: Tensor, *, served: bool, classes: int | None = None
) -> tuple[Graph, float]:
    """The shrunk graph, which answers as the model does (if `served`, in the engine), and its
    logit error."""
    expected = answers(model, images, classes)
    shrunk = shrink(graph)
    run = _in_engine if served else _in_torch
    if (error := logit_error(run(shrunk, images), expected)) <= TOLERANCE:
        return shrunk, error
    allowed = TOLERANCE + _ROUNDING_ALLOWED * _rounding(model, images, expected, classes)
    if error <= allowed:
        return shrunk, error
    if logit_error(_in_torch(graph, images), expected) > allowed:
        where = first_differing_layer(model, images)
        cause = (
            f"{where} does something that prunery cannot follow. Its result must follow from the "
            "image by torch's operations alone: not by NumPy, random numbers, the batch's size "
            "or earlier calls"
        )
    else:
        stage: Runner = lambda part, batch: run(shrink(part), batch)  # noqa: E731
        cause = (
            f"{_first_node_astray(graph, images, stage)} is where they part, once it is folded"
            f"{' and run in the engine' if served else ''}. Please report this"
        )
    raise UnsupportedModelError(
        f"prunery's copy of the model does not give the model's own answers (they differ by "
        f"{error:.1e} of their size): {cause}."
    )


def _rounding(model: nn.Module, images: Tensor, expected: Tensor, classes: int | None) -> float:
    """How far the model is from itself in double precision, unless it is random."""
    if logit_error(answers(model, images, classes), expected) > TOLERANCE:
        return 0.0
    try:
        return logit_error(expected, answers(copy_of(model).double(), images, classes))
    except (RuntimeError, ValueError):  # It names a type of its own in forward.
        return 10 * torch.finfo(next(model.parameters(), images).dtype).eps


@torch.no_grad()
def _in_torch(graph: Graph, images: Tensor) -> Tensor:
    return to_torch(graph)(images.clone())


def _in_engine(graph: Graph, images: Tensor) -> Tensor:
    # This refuses a model that is past the limits of a file.
    encode_model(model := ModelFile(graph))
    return torch.from_numpy(Engine(model, 1)(images.numpy()))


def _first_node_astray(graph: Graph, images: Tensor, run: Runner) -> str:
    numbers = [number for number, follows in enumerate(graph.follows_input()) if follows][1:]

    def astray(number: int) -> bool:
        part = graph.ending_at(number)
        part.flat_output = False
        return logit_error(run(part, images), _in_torch(part, images)) > TOLERANCE

    number = numbers[min(bisect.bisect(numbers, False, key=astray), len(numbers) - 1)]
    node = graph.nodes[number]
    before = [graph.nodes[n].name for n in sorted(graph.ancestors(number)) if graph.nodes[n].name]
    step = f"the {node.attrs.get('kind', node.op)} after " if not node.name else ""
    return step + (f"its layer {before[-1]}" if before else "the image")
