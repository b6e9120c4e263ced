"""Every back end against torch itself."""

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery.compress.peers import onnx_runtime
from prunery.export.to_onnx import to_onnx
from prunery.importers.models.build import build_model
from prunery_runtime.engine.engine import Engine
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.planning import sums_calls
from prunery_runtime.engine.planning.program import plan
from prunery_runtime.engine.target import TARGETS, host_targets
from prunery_runtime.graph.model_file import read_model
from prunery_runtime.graph.shrink import ignores_input
from tests.helpers import ZOO, lived_in, relative_error
from tests.runtime.engine.cases import assembly, live_model

pytestmark = pytest.mark.filterwarnings("ignore:Pruning has emptied", "ignore:Using padding")


@pytest.mark.parametrize("seed", range(120))
@torch.no_grad()
def test_random_graphs_in_every_back_end(seed):
    model, images = live_model(seed)
    expected = model(images)
    path = prunery.save(model, images, "m.prunery")
    assert not ignores_input(read_model(path).graph)
    assert relative_error(prunery.load(path)(images), expected) < 1e-4
    assert relative_error(onnx_runtime(to_onnx(read_model(path)))(images.numpy()), expected) < 1e-4
    for isa in host_targets():
        assert relative_error(Engine(path, 1, isa=isa)(images.numpy()), expected) < 1e-4, isa


@pytest.mark.parametrize("isa", ["avx512", "neon"])
@torch.no_grad()
def test_other_processors_tilings_in_this_ones_instructions(isa, monkeypatch):
    monkeypatch.setitem(host_targets(), isa, TARGETS[isa].on_host())
    for seed in range(40):
        model, images = live_model(seed)
        engine = Engine(prunery.save(model, images, "m.prunery"), 2, isa=isa)
        assert relative_error(engine(images.numpy()), model(images)) < 1e-4, seed


@pytest.mark.parametrize("arch", [*ZOO, "resnet20", "preresnet20", "preresnet50"])
@torch.no_grad()
def test_common_cnns_compact_exactly_and_run_in_the_engine(arch):
    images = torch.randn(3, 3, 64, 64)
    model = lived_in(build_model(arch, 10, (3, 64, 64)), images)
    dense_macs = prunery.count_macs(model, images)
    prunery.prune_filters(model, images, keep=0.5)
    small, expected = prunery.compact(model, images), model(images)
    assert relative_error(small(images), expected) < 1e-4
    assert prunery.count_macs(small, images) <= 0.8 * dense_macs
    # Every second layer becomes sparse, so that both kernels run.
    for weight in [each for each in small.parameters() if each.ndim > 1][::2]:
        weight *= (torch.rand_like(weight) < 0.25) * 2
    engine = Engine(prunery.save(small, images, "m.prunery"), 2)
    assert relative_error(engine(images.numpy()), small(images)) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize("sparsity", [0.9, 0.995])
def test_a_residual_stream_with_idle_channels(sparsity):
    images = torch.randn(2, 3, 32, 32)
    model = lived_in(build_model("resnet32", 10, (3, 32, 32)), images)
    prunery.prune_weights(model, sparsity, exclude=["conv1", "fc"])
    engine = Engine(prunery.save(model, images, "m.prunery"), 1)
    assert relative_error(engine(images.numpy()), model(images)) < 1e-4


@pytest.mark.parametrize(
    "activation",
    [nn.Sigmoid(), nn.SiLU(), nn.Tanh(), nn.GELU(), nn.GELU("tanh"), nn.Mish(), nn.ELU()],
)
def test_activations_over_the_whole_range(activation):
    x = torch.cat(
        [torch.linspace(-12, 12, 992), torch.tensor([-1e4, -200, -88, 0, 88, 89, 200, 1e4])]
    )
    x = x.view(1, 1, 25, 40)
    actual = Engine(prunery.save(activation, x, "m.prunery"))(x.numpy())
    np.testing.assert_allclose(actual, activation(x.double()), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("isa", TARGETS)
def test_every_instruction_set_compiles_to_its_own_vectors(isa):
    kernels = []
    for seed in range(25):
        graph = read_model(prunery.save(*live_model(seed), "m.prunery")).graph
        kernels += plan(lower(graph), TARGETS[isa], 1).kernels()
    marks = {"avx512": "%zmm", "avx2": "vfmadd", "sse2": "mulps", "neon": "fmla"}
    assert marks[isa] in assembly(kernels, TARGETS[isa])
    assert len({type(kernel) for kernel in kernels}) >= 7


@pytest.mark.parametrize("side", [2, 4, 5, 8])
@torch.no_grad()
def test_unfinished_sums_leave_the_next_plane_s_margin_alone(side, monkeypatch):
    """With a small cache, rows are stored half done while their neighbours in memory are read."""
    monkeypatch.setattr(sums_calls, "level_one_cache", lambda: 1024)
    torch.manual_seed(side)
    convs = [nn.Conv2d(24, 24, 3, padding=1) for _ in range(6)]
    for conv in convs:
        conv.weight *= 3 * (torch.rand_like(conv.weight) < 0.4)
    model, images = nn.Sequential(*convs).eval(), torch.randn(2, 24, side, side)
    path = prunery.save(model, images, "m")
    for isa in host_targets():
        assert (
            relative_error(prunery.Engine(path, 1, isa=isa)(images.numpy()), model(images)) < 1e-5
        )
