"""What the planned program leaves out. Right answers alone would not show it."""

import numpy as np
import torch
from torch import nn

import prunery
from prunery.importers.capture.capture import capture
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.lowering.steps import ZERO, Resample, Strided, Sums
from prunery_runtime.engine.planning.memory import plan_memory
from prunery_runtime.engine.planning.program import plan
from prunery_runtime.engine.target import TARGETS
from prunery_runtime.graph.shrink import shrink
from tests.nets import Apply, conv_bn


def lowered(*layers, sparsity=0.7, side=12):
    model = nn.Sequential(conv_bn(3, 16), *layers).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data *= torch.rand_like(layer.weight) >= sparsity
    return lower(shrink(capture(model, torch.zeros(1, 3, side, side))))


def between_the_ends(steps):
    """Without the input, its copy, the first convolution and the output's copy."""
    return steps.steps[3:-1]


def block(branch, shortcut=None):
    return Apply(lambda x, a, b: (a(x) + b(x)).relu(), branch, shortcut or nn.Identity())


def test_convolution_norm_add_and_relu_are_one_step_that_works_in_place():
    steps = lowered(block(nn.Sequential(conv_bn(16, 16), conv_bn(16, 16)[:2])))
    _, last = between_the_ends(steps)
    assert (last.low, last.high) == (0, np.inf)
    assert np.array_equal(last.residual, steps.steps[2].out)
    offsets = plan_memory(steps).offsets
    assert np.array_equal(offsets[last.out], offsets[last.residual])


def test_relu6_is_a_clip_of_the_convolution():
    (step,) = between_the_ends(lowered(nn.Conv2d(16, 16, 3), nn.ReLU6()))[-1:]
    assert (type(step), step.low, step.high) == (Sums, 0, 6)


def test_a_projection_shortcut_joins_the_blocks_last_convolution():
    branch = nn.Sequential(conv_bn(16, 16), conv_bn(16, 32)[:2])
    _, last = between_the_ends(lowered(block(branch, conv_bn(16, 32, 1)[:2])))
    assert len(last.planes) == 16 * 9 + 16
    assert (last.residual == ZERO).all()


def test_joining_and_shuffling_channels_moves_nothing():
    shuffle = Apply(lambda x, a: torch.cat([x, a(x)], 1).flip(1), conv_bn(16, 8))
    assert [type(s) for s in between_the_ends(lowered(shuffle, conv_bn(24, 4)))] == [Sums, Sums]


def test_a_block_skips_the_channels_that_it_has_no_weight_for():
    blocks = [block(nn.Sequential(conv_bn(16, 4), conv_bn(4, 16)[:2])) for _ in range(2)]
    blocks[0].layers[0][1][0].weight.data[:10] = 0
    blocks[1].layers[0][0][0].weight.data[:, :10] = 0
    assert [len(s.out) for s in between_the_ends(lowered(*blocks, sparsity=0.3))] == [4, 6, 4, 16]


def test_taps_that_only_see_padding_are_dropped():
    (step,) = between_the_ends(lowered(conv_bn(16, 16), sparsity=0, side=1))
    assert step.matrix.row_counts.max() == 16


def test_max_pooling_is_vector_code_only_where_zero_borders_are_harmless():
    after_relu, after_conv = nn.MaxPool2d(3, 2, 1), [nn.Conv2d(16, 4, 1), nn.MaxPool2d(3, 2, 1)]
    assert type(between_the_ends(lowered(after_relu))[-1]) is Strided
    assert type(between_the_ends(lowered(*after_conv))[-1]) is Resample


def test_the_kernel_follows_the_sparsity():
    for sparsity, kernel in ((0.1, "dense"), (0.6, "sparse")):
        program = plan(lowered(conv_bn(16, 16), sparsity=sparsity), TARGETS["avx2"], 1)
        assert program.labels[-2]["kernel"] == kernel


def test_only_large_steps_are_shared_among_threads():
    program = plan(lowered(conv_bn(16, 64), side=48), TARGETS["avx2"], 2)
    assert [len(parts) for parts in program.steps[:3:2]] == [1, 2]


def test_a_program_holds_no_address():
    model = prunery.prune_weights(nn.Sequential(conv_bn(3, 8), conv_bn(8, 8, stride=2)), 0.5)
    graph = shrink(capture(model, torch.zeros(1, 3, 9, 9)))
    first, second = (plan(lower(graph), TARGETS["neon"], 2) for _ in range(2))
    assert first.steps == second.steps
    assert np.array_equal(first.tables, second.tables)
