"""From the graph to a `torch.export` program."""

import io

import torch

from prunery.convert.to_torch import to_torch
from prunery.graph.graph import Graph


def exported_program(graph: Graph) -> bytes:
    """What `torch.export.load` reads, with a free batch size."""
    # A batch of one would be taken for a constant.
    example = torch.zeros(2, *graph.input_shape)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    buffer = io.BytesIO()
    torch.export.save(
        torch.export.export(to_torch(graph), (example,), dynamic_shapes=shapes), buffer
    )
    return buffer.getvalue()
