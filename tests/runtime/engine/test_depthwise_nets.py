"""The kernels of MobileNets and their kin, against torch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery_runtime.engine import engine as engine_module
from prunery_runtime.engine.lowering.bands import in_bands
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.planning import program
from prunery_runtime.engine.planning.memory import plan_memory
from prunery_runtime.engine.running.loaded import LoadedProgram
from prunery_runtime.engine.target import TARGETS
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.model_file import ModelFile, read_model
from prunery_runtime.graph.ranges import Ranges
from prunery_runtime.graph.tensors import RoundedTensor
from tests.helpers import lived_in, relative_error
from tests.nets import conv_bn, head, random_depthwise_model
from tests.runtime.engine.cases import depthwise_file

POINTWISE = {"stride": [1, 1], "padding": [0] * 4, "dilation": [1, 1], "groups": 1}


@pytest.fixture
def in_small_pieces(monkeypatch):
    """Gives a function after which even a tiny model runs in bands, and on every thread."""

    def start():
        monkeypatch.setattr(engine_module, "_BAND_BYTES", 1)
        monkeypatch.setattr(engine_module, "_LEAST_WORK_TO_SHARE", 0)
        monkeypatch.setattr(program, "_LEAST_WORK_FOR_A_THREAD", 1)

    return start


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_float32_matches_torch(seed, every_isa, in_small_pieces):
    model, images = random_depthwise_model(seed)
    path = prunery.save(model, images, "m")
    in_small_pieces()
    engine = prunery.Engine(path, 2, isa=every_isa[seed % 4])
    assert relative_error(engine(images.numpy()), model(images)) < 1e-4


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_integers_match_torch_with_the_same_bits_everywhere(seed, every_isa, in_small_pieces):
    path, images = depthwise_file(seed)
    logits = prunery.Engine(path, 1)(images)
    assert relative_error(logits, prunery.load(path)(torch.from_numpy(images))) < 0.02
    in_small_pieces()
    assert np.array_equal(prunery.Engine(path, 2, isa=every_isa[seed // 2 % 4])(images), logits)


@pytest.mark.parametrize(("isa", "feature"), [("sse2", "+avx512vnni"), ("neon", "+dotprod")])
def test_bytes_that_were_planned_for_another_processor_give_the_same_bits(isa, feature):
    """As in an engine that was pickled there."""
    path, images = depthwise_file(1)
    saved, expected = read_model(path, keep_sparse=True), prunery.Engine(path, 1)(images)
    there, logits = replace(TARGETS[isa], features=feature), np.empty_like(expected)
    planned = program.plan(lower(saved.graph, saved.ranges), there, 1)
    assert 4 in {getattr(kernel, "depth", 0) for kernel in planned.kernels()}
    LoadedProgram(planned).run_images(images, logits)
    assert np.array_equal(logits, expected)


def test_those_models_reach_every_kernel():
    labels = []
    for seed in range(4):
        saved = read_model(depthwise_file(seed)[0], keep_sparse=True)
        labels += map(program._label, lower(saved.graph, saved.ranges).steps)
    found = {(label["kernel"], label["number"]) for label in labels}
    assert {
        ("dot", "int8"),
        ("dot", "int16"),
        ("depthwise", "int16"),
        ("linear", "float32"),
    } <= found


def one_layer(weight, side, exponents, activation=None):
    graph = Graph([weight.shape[1], 1, side], flat_output=False)
    tensors = {"weight": RoundedTensor.rounding(weight, 8), "bias": np.zeros(len(weight), "f4")}
    graph.add(Node("conv", (0,), POINTWISE, tensors))
    if activation:
        graph.activation(1, activation)
    by_node = zip(graph.nodes, exponents, strict=False)
    ranges = {n: np.full(node.shape[0], e, np.int8) for n, (node, e) in enumerate(by_node)}
    return ModelFile(graph, ranges=Ranges(ranges))


@pytest.mark.parametrize("kind", ["hardswish", "silu"])
@pytest.mark.parametrize("exponent", [-3, 1, 2, 4, 5, 9, 15, 16, 20])
def test_integer_activations_are_right_to_a_step_over_any_range(kind, exponent):
    model = one_layer(np.full((1, 1, 1, 1), 0.5, np.float32), 4096, [exponent] * 3)
    gated = one_layer(np.full((1, 1, 1, 1), 0.5, np.float32), 4096, [exponent] * 3, kind)
    step = 2.0 ** (exponent - 15)
    stored = np.concatenate([np.arange(-2048, 2048), np.arange(-32768, 32768, 16)])
    images = (stored * step).astype(np.float32).reshape(2, 1, 1, -1)
    expected = getattr(nn.functional, kind)(torch.from_numpy(prunery.Engine(model, 1)(images)))
    assert np.abs(
        prunery.Engine(gated, 1)(images) - expected.numpy()
    ).max() < 1.6 * step + 5e-4 * min(1, 2.0**exponent)


@pytest.mark.parametrize("side", [1, 7])
def test_the_longest_and_loudest_row_does_not_wrap(side):
    weight = np.ones((48, 4000, 1, 1), np.float32)
    images = np.ones((2, 4000, 1, side), np.float32) * np.float32([1, -1])[:, None, None, None]
    engine = prunery.Engine(one_layer(weight, side, [1, 13]), 1)
    assert {"dot", "linear"} & {step["kernel"] for step in engine.profile(1)}
    np.testing.assert_allclose(engine(images), 4000 * images[:, :48], rtol=0.01)


def test_8_bit_inputs_follow_each_pixel_s_own_size():
    """One scale for all would round the faint pixel to nothing."""
    rng = np.random.default_rng(0)
    model = one_layer(rng.normal(0, 0.05, (64, 64, 1, 1)).astype(np.float32), 2, [2, 2])
    model = replace(model, ranges=replace(model.ranges, byte_inputs=frozenset([1])))
    images = (rng.uniform(-1, 1, (1, 64, 1, 2)) * [3, 0.02]).astype(np.float32)
    expected = np.asarray(model.graph.nodes[1].tensors["weight"])[:, :, 0, 0] @ images[0, :, 0]
    errors = np.abs(prunery.Engine(model, 1)(images)[0, :, 0] - expected).max(0)
    assert (errors < 0.02 * np.abs(expected).max(0)).all()
    assert errors[0] > 8 * 2.0**-13


@torch.no_grad()
def test_bands_leave_only_a_part_of_the_expansion_in_memory():
    layers = conv_bn(3, 96, 1), conv_bn(96, 96, stride=2, groups=96), conv_bn(96, 4, 1)
    images = torch.randn(1, 3, 64, 64)
    whole = lower(read_model(prunery.save(nn.Sequential(*layers).eval(), images, "m")).graph)
    assert plan_memory(in_bands(whole, 1 << 16)).size < 0.3 * plan_memory(whole).size


@torch.no_grad()
def test_saving_gives_8_bit_inputs_only_to_layers_that_bear_them():
    """The second dense layer's inputs have one channel that is a thousand times the others."""
    torch.manual_seed(0)
    images = nn.functional.interpolate(torch.randn(64, 3, 2, 2), 8, mode="bilinear")
    layers = conv_bn(3, 64), conv_bn(64, 64, 1), conv_bn(64, 64, 1), conv_bn(64, 64, 1)
    model = lived_in(nn.Sequential(*layers, head(64)), images)
    model[1][1].bias[0] = 1000
    model[2][0].weight[:, 0] = 1e-3
    model[2][1].running_mean += 1
    saved = read_model(prunery.save(model, images, "m", quantize="int16"))
    names = {saved.graph.nodes[number].name for number in saved.ranges.byte_inputs}
    assert names and "2.0" not in names
