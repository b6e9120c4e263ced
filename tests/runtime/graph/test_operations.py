import pytest

from prunery.export.to_onnx import WRITERS
from prunery.export.to_torch import LAYERS
from prunery_runtime.engine.lowering.operations import LOWERINGS
from prunery_runtime.graph.operations import OPERATIONS


@pytest.mark.parametrize("table", [LAYERS, WRITERS, LOWERINGS], ids=["torch", "onnx", "engine"])
def test_each_back_end_has_every_operation(table):
    assert table.keys() >= OPERATIONS.keys()
