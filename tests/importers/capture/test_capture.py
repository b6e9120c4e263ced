import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import prunery
from prunery.importers.models.build import build_model
from prunery_runtime.errors import UnsupportedModelError
from tests.helpers import lived_in, relative_error
from tests.nets import Apply, attention, conv_bn, head, tiny

IMAGES = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def overwrite_a_slice(x):
    y = x * 2
    y[:, :2] += x[:, 2:]
    return y


def accumulate(x):
    total = torch.ones_like(x)
    total += x
    return total


def fill_a_buffer(x):
    out = x.new_zeros(len(x), 6, 8, 8)
    out[:, 1:5] = x
    return out


@pytest.mark.parametrize(
    "function",
    [
        overwrite_a_slice,
        accumulate,
        fill_a_buffer,
        lambda x: torch.cat([x, x.mul(0), torch.zeros_like(x)], 1),
        lambda x: torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2]], 1),
        lambda x: x.view(-1, 2, 2, 8, 8).transpose(1, 2).flatten(1, 2),
        lambda x: x * x.flatten(2).mean(2)[:, :, None, None].expand_as(x),
        lambda x: 1 - x.flip(3).roll(2, 2) + torch.arange(8.0),
        lambda x: torch.stack([x, x.relu()], 1).sum(1) + x.max(1, keepdim=True)[0],
        lambda x: x.mean(3).mean(2) @ torch.ones(4, 2),
        lambda x: torch.cdist(x.mean((2, 3)), torch.arange(12.0).view(3, 4) / 9),
        lambda x: x.mT.relu(),
    ],
)
def test_ways_of_writing_a_forward_method(function):
    model = lived_in(nn.Sequential(conv_bn(3, 4), Apply(function)), IMAGES)
    assert relative_error(prunery.compact(model, IMAGES)(IMAGES), model(IMAGES)) < 1e-5


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (attention(), "layer 0.1 calls matmul"),
        (Apply(lambda x: x.cumsum(1)), "cumsum.*Rewrite that step"),
        (Apply(lambda x: x.flatten(2).bmm(x.flatten(2).mT)), "calls bmm.*Take a model without it"),
        (Apply(lambda x: x if x[0, 0, 0, 0].item() > 0 else -x), "on the image.*torch.where"),
        (Apply(lambda x: x - x.mean(0)), "mixes the images"),
        (Apply(lambda x: x.flip(0).relu()), "mixes the images"),
        (Apply(lambda x: "cat"), "must return its class scores"),
        (nn.ConvTranspose2d(3, 3, 2), "plain 2-D"),
        (nn.Upsample(scale_factor=2, mode="bicubic"), "calls interpolate in bicubic mode"),
    ],
)
def test_what_cannot_be_captured_is_named(layer, message):
    with pytest.raises(UnsupportedModelError, match=message):
        prunery.compact(nn.Sequential(layer), IMAGES)


def test_saving_in_mid_training_leaves_the_model_as_it_was():
    model = tiny()
    model[0][1].eval()
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    prunery.save(model, IMAGES, "m")
    assert [m.training for m in model.modules()] == modes
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    model(IMAGES).sum().backward()


def test_a_model_pruned_by_torch_itself_enters():
    model = lived_in(nn.Sequential(conv_bn(3, 8), head(8)), IMAGES)
    prune.l1_unstructured(model[0][0], "weight", 0.9)
    engine = prunery.Engine(prunery.save(model, IMAGES, "m"))
    assert relative_error(engine(IMAGES.numpy()), model(IMAGES)) < 1e-5


@pytest.mark.parametrize(
    "arch", ["resnet20", "torchvision:mobilenet_v3_small", "timm:convnext_atto"]
)
def test_macs_agree_with_torchs_own_counter(arch):
    model, images = build_model(arch, 10, (3, 32, 32)).eval(), torch.zeros(2, 3, 32, 32)
    with FlopCounterMode(display=False) as counter:
        model(images)
    assert prunery.count_macs(model, images) == counter.get_total_flops() // 4


def test_a_limit_of_the_graph_names_the_users_line():
    model = Apply(lambda x: nn.functional.conv2d(x, torch.ones(2, 3, 1, 1), stride=300))
    with pytest.raises(UnsupportedModelError, match=r"\(test_capture.py, line \d+\).* stride"):
        prunery.count_macs(model, IMAGES)
