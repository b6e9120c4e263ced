"""From the graph to a `torch.export` program."""

import io
import json

import torch

from prunery.export.facts import facts
from prunery.export.to_torch import to_torch
from prunery_runtime.graph.model_file import ModelFile


def exported_program(model: ModelFile) -> bytes:
    """What `torch.export.load` reads, with a free batch size."""
    # A batch of one would be taken for a constant.
    example = torch.zeros(2, *model.graph.input_shape)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(to_torch(model.graph), (example,), dynamic_shapes=shapes)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"facts.json": json.dumps(facts(model))})
    return buffer.getvalue()
