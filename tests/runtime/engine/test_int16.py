import re
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery.importers.models.build import build_model
from prunery_runtime.engine import engine as engine_module
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.planning import sums_calls
from prunery_runtime.engine.planning.program import plan
from prunery_runtime.engine.target import TARGETS
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model
from prunery_runtime.graph.ranges import Ranges
from tests.helpers import lived_in, relative_error
from tests.nets import conv_bn, head, tiny
from tests.runtime.engine.cases import assembly, live_model, saved_as_int16

pytestmark = pytest.mark.filterwarnings("ignore:Using padding")


@pytest.mark.parametrize("seed", range(50))
@torch.no_grad()
def test_random_graphs_match_their_rounded_weights_with_the_same_bits_everywhere(seed, every_isa):
    model, images = live_model(seed)
    path = saved_as_int16(model, images, every_other_in_float32=seed % 4 == 0)
    logits = prunery.Engine(path, 1)(images.numpy())
    assert relative_error(logits, prunery.load(path)(images)) < 0.01
    assert relative_error(logits, model(images)) < 0.05
    for isa in every_isa[seed % 2 :: 2]:
        assert np.array_equal(prunery.Engine(path, 3, isa=isa)(images.numpy()), logits), isa


@pytest.mark.parametrize(
    "arch",
    [
        "resnet20",
        "preresnet20",
        *(f"torchvision:{name}" for name in ("mobilenet_v3_small", "shufflenet_v2_x0_5")),
        *(f"timm:{name}" for name in ("convnext_atto", "resnet10t")),
    ],
)
@torch.no_grad()
def test_common_cnns_run_their_convolutions_in_int16(arch):
    images = torch.randn(6, 3, 64, 64)
    model = lived_in(build_model(arch, 10, (3, 64, 64)), images)
    for weight in (each for each in model.parameters() if each.ndim > 1 and each.shape[1] > 8):
        weight *= (torch.rand_like(weight) < 0.25) * 2
    engine = prunery.Engine(saved_as_int16(model, images[:4]), 2)
    assert relative_error(engine(images.numpy()), prunery.load("m")(images)) < 0.01
    macs = Counter()
    for step in engine.profile(1):
        macs[step["number"]] += step["macs"] * (step["kernel"] != "linear")
    assert macs["float32"] < 0.03 * macs["int16"]


def test_the_arithmetic_is_a_rounded_product_and_a_saturating_sum(every_isa):
    """One weight of 3/16, from an input range of 4 to an output range of 1."""
    graph = Graph([1, 9, 9], flat_output=False)
    attrs = {"stride": [1, 1], "padding": [0] * 4, "dilation": [1, 1], "groups": 1}
    weight, bias = np.full((1, 1, 1, 1), 0.1875, np.float32), np.float32([0.25])
    graph.add(Node("conv", (0,), attrs, {"weight": weight, "bias": bias}))
    write_model(ModelFile(graph, ranges=Ranges({0: np.int8([2]), 1: np.int8([0])})), "m")
    images = np.random.default_rng(0).uniform(-6, 6, (4, 1, 9, 9)).astype(np.float32)
    stored = np.rint(images * 2**13).clip(-32768, 32767).astype(int)
    expected = (8192 + ((stored * 24576 + 2**14) >> 15)).clip(-32768, 32767) / 2**15
    assert expected.max() == 32767 / 32768
    for isa in every_isa:
        assert np.array_equal(prunery.Engine("m", isa=isa)(images), expected), isa


@torch.no_grad()
def test_values_out_of_range_saturate_and_never_wrap():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), head(8))
    for parameter in model.parameters():
        parameter.abs_()
    engine = prunery.Engine(saved_as_int16(model, torch.randn(4, 3, 12, 12)), 1)
    levels = np.float32([-1e30, -1e4, -9, -1, 0, 1, 3, 9, 30, 1e4, 1e30])
    logits = engine(levels[:, None, None, None] * np.ones((3, 12, 12), np.float32))
    assert (np.diff(logits, axis=0) >= 0).all()
    assert np.array_equal(logits[-1], logits[-2])
    assert (logits[-1] > logits[4]).all()


def test_a_nan_image_shows_and_does_not_spoil_the_next():
    images = torch.randn(2, 3, 8, 8)
    engine = prunery.Engine(saved_as_int16(tiny().eval(), images), 1)
    clean = engine(images.numpy())
    images[0, 2, 7, 7] = torch.nan
    logits = engine(images.numpy())
    assert np.isnan(logits[0]).all()
    assert np.array_equal(logits[1], clean[1])


@torch.no_grad()
def test_threads_and_cache_sizes_leave_the_bits_alone_even_in_saturation(monkeypatch):
    images = torch.randn(2, 3, 40, 40)
    model = lived_in(
        nn.Sequential(conv_bn(3, 96), conv_bn(96, 96, stride=8), conv_bn(96, 96)), images
    )
    path, loud = saved_as_int16(model, images), 40 * images.numpy()
    expected = prunery.Engine(path, 1)(loud)
    monkeypatch.setattr(engine_module, "_LEAST_WORK_TO_SHARE", 0)
    for threads, cache in ((2, 2048), (3, 1 << 20)):
        monkeypatch.setattr(sums_calls, "level_one_cache", lambda size=cache: size)
        assert np.array_equal(prunery.Engine(path, threads)(loud[:1]), expected[:1])


@pytest.mark.parametrize(
    ("isa", "instructions"),
    [
        ("avx512", r"vpmulhrsw.*zmm[\s\S]*vpaddsw"),
        ("avx2", r"vpmulhrsw.*ymm[\s\S]*vpaddsw"),
        ("neon", r"sqrdmulh[\s\S]*sqadd"),
    ],
)
def test_each_instruction_set_gets_its_own_two_instructions(isa, instructions):
    model = read_model(saved_as_int16(tiny().eval(), torch.randn(2, 3, 8, 8)))
    program = plan(lower(model.graph, model.ranges), TARGETS[isa], 1)
    code = assembly(program.kernels(), program.target)
    assert re.search(instructions, code)
    assert not re.search("fmadd|fmla", code)
