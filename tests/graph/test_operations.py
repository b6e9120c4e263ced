import pytest

from prunery.convert.to_onnx import WRITERS
from prunery.convert.to_torch import LAYERS
from prunery.engine.lowering.operations import LOWERINGS
from prunery.graph.operations import OPERATIONS


@pytest.mark.parametrize("table", [LAYERS, WRITERS, LOWERINGS], ids=["torch", "onnx", "engine"])
def test_each_back_end_has_every_operation(table):
    assert table.keys() >= OPERATIONS.keys()
