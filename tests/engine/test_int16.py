import numpy as np
import pytest
import torch

import prunery
from prunery.convert.capture import capture
from prunery.engine.target import TARGETS, host_targets
from prunery.graph.model_file import ModelFile, write_model
from prunery.graph.shrink import shrink
from prunery.quantization.calibrate import calibrate
from prunery.quantization.int16 import to_int16
from tests.engine.cases import live_model
from tests.helpers import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Using padding")


def saved(model, images, every_other_wide=False):
    graph = shrink(capture(model, images))
    convs = [n for n, node in enumerate(graph.nodes) if node.op == "conv"]
    wide = convs[::2] if every_other_wide else ()
    write_model(to_int16(ModelFile(graph), calibrate(graph, [images]), wide=wide), "m")
    return "m"


@pytest.fixture
def every_isa(monkeypatch):
    """Those that the host lacks have their own vectors and tiles, in the host's instructions."""
    for isa in TARGETS.keys() - host_targets().keys():
        monkeypatch.setitem(host_targets(), isa, TARGETS[isa].on_host())
    return list(TARGETS)


@pytest.mark.parametrize("seed", range(70))
@torch.no_grad()
def test_random_graphs_match_their_rounded_weights_with_the_same_bits_everywhere(seed, every_isa):
    model, images = live_model(seed)
    path = saved(model, images, every_other_wide=seed % 4 == 0)
    logits = prunery.Engine(path, 1)(images.numpy())
    assert relative_error(logits, prunery.load(path)(images)) < 0.01
    assert relative_error(logits, model(images)) < 0.05
    for isa in every_isa[seed % 2 :: 2]:
        assert np.array_equal(prunery.Engine(path, 3, isa=isa)(images.numpy()), logits), isa
