import numpy as np
import pytest
import torch
from torch.nn import functional as F

from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.planning import program
from prunery_runtime.engine.running.loaded import LoadedProgram
from prunery_runtime.engine.target import TARGETS
from prunery_runtime.graph.graph import Graph, Node


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize(
    ("heads", "width", "size"), [(1, 1, (1, 1)), (3, 8, (1, 53)), (2, 6, (5, 3)), (4, 3, (1, 17))]
)
def test_attention_is_torchs(heads, width, size, isa, monkeypatch):
    monkeypatch.setattr(program, "_LEAST_WORK_FOR_A_THREAD", 1)
    shape = (heads * width, *size)
    graph = Graph([3 * shape[0], *size], flat_output=False)
    parts = [graph.gather([0], part) for part in np.split(np.arange(3 * shape[0]), 3)]
    graph.nodes.append(Node("attention", tuple(parts), {"heads": heads, "scale": 0.7}, shape=shape))
    images, found = 3 * torch.randn(1, *graph.input_shape), np.empty((1, *shape), np.float32)
    LoadedProgram(program.plan(lower(graph), TARGETS[isa], 2)).run_together(
        images.numpy(), found, 2
    )
    q, k, v = images.view(3, heads, width, -1).transpose(2, 3)
    expected = F.scaled_dot_product_attention(q, k, v, scale=0.7).transpose(1, 2).reshape(1, *shape)
    np.testing.assert_allclose(found, expected, atol=1e-4)
