"""What CNN code is written with, against torch itself. `compact` refuses any wrong capture."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import prunery
from prunery.export.to_onnx import to_onnx
from prunery.importers.capture.capture import capture
from prunery_runtime.graph.model_file import ModelFile
from tests.helpers import lived_in, relative_error
from tests.nets import Apply

IMAGES = torch.randn(3, 3, 6, 6, generator=torch.Generator().manual_seed(0))
STORED = torch.randn(4, 5, generator=torch.Generator().manual_seed(1))
GRID = torch.linspace(-1, 1, 6).expand(1, 1, 6, 6)


def paste(x):
    y = x.relu()
    y[:, :, 1:4, 2:5] = x.tanh()[:, :, :3, :3]
    return y


def assign_through_a_mask(x):
    y = x * 2
    y[y < 0] = 0.5
    return y


def pooled(x):
    return x.mean((2, 3))


def global_response(x):
    x = x.permute(0, 2, 3, 1)
    size = x.norm(p=2, dim=(1, 2), keepdim=True)
    scaled = x * size / (size.mean(-1, keepdim=True) + 1e-6)
    return torch.addcmul(STORED[:, 0], STORED[:, 1], scaled).permute(0, 3, 1, 2)


CASES = {
    "side by side": lambda x: torch.cat([x, x.relu()], 3).sigmoid(),
    "one more column": lambda x: torch.cat([x, x.tanh()[..., :1]], 3),
    "strips": lambda x: torch.cat([x.mean(2, True), x.amax(2, True)], 2).relu(),
    "halves of the channels": lambda x: torch.cat([x[:, :2], x[:, 2:]], 2),
    "coordinate attention": lambda x: F.conv2d(
        torch.cat([x.mean(3, True), x.mean(2, True).permute(0, 1, 3, 2)], 2),
        STORED.T[..., None, None],
    ),
    "row on end": lambda x: x * F.max_pool2d(x.mean(2, True).transpose(2, 3), 1),
    "pasted": paste,
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "coordinates": lambda x: torch.cat([x, GRID.expand(len(x), -1, -1, -1)], 1),
    "gem": lambda x: pooled(x.clamp(min=1e-6).pow(torch.tensor([2.7]))).pow(1 / 2.7),
    "powers": lambda x: x**3 + (x.abs() + 1) ** -2 + 2**x + x.relu() ** STORED[:, :1, None].abs(),
    "lp pool": lambda x: F.lp_pool2d(x, 2, 2),
    "spread": lambda x: x.std((2, 3)) + x.var((2, 3), unbiased=False) + x.flatten(2).std(2),
    "var and mean": lambda x: sum(torch.var_mean(x, (2, 3))) * sum(torch.std_mean(x, (2, 3))),
    "standardised input": lambda x: (x - x.mean((1, 2, 3), True)) / x.std((1, 2, 3), keepdim=True),
    "normalize": lambda x: F.normalize(x) + F.normalize(x, p=1) + x.norm(torch.inf, 1, True),
    "cosine": lambda x: F.cosine_similarity(pooled(x)[:, None], STORED.T[None], dim=2),
    "global response": global_response,
    "where": lambda x: torch.where((x > 0) & ~(x >= 1), x, (x * 30).clamp(max=0).exp()) * (x <= 2),
    "masks": lambda x: x.masked_fill(x < -0.3, 2.0) + assign_through_a_mask(x) + x.sign(),
    "soft": lambda x: F.softplus(x, 2) + F.logsigmoid(x) + F.softsign(x) + x.abs().log1p(),
    "units": lambda x: F.selu(x) + F.celu(x, 2) + F.threshold(x, 0.1, -1) + F.rrelu(x),
    "erf": lambda x: x.erf() + (x * 9).erf(),
    "global context": lambda x: x.flatten(2)[:, None] @ x[:, :1].flatten(2).softmax(2)[..., None],
    "weighted pixels": lambda x: torch.bmm(x[:, :1].flatten(2), x.flatten(2).transpose(1, 2)),
    "enlarged": lambda x: F.interpolate(x, (9, 14), mode="bilinear", antialias=True),
    "glu": lambda x: F.glu(x, 1),
    "least": lambda x: torch.min(x, x.tanh()) + x.amin(1, True) + x.min(2, True)[0],
    "mixes": lambda x: torch.lerp(x, x.relu(), 0.3).add(x, alpha=2),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "attention pooling": lambda x: (x.flatten(2) * x[:, :1].flatten(2).softmax(2)).sum(2),
    "whole layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms norm": lambda x: F.rms_norm(pooled(x), [4], STORED[:, 0]),
    "local response": lambda x: F.local_response_norm(x * 9, 3, 0.1),
    "einsum head": lambda x: torch.einsum("nc,ck->nk", pooled(x), STORED),
    "einsum map": lambda x: torch.einsum("ck,nchw->nkhw", STORED, x),
    "einsum pooling": lambda x: torch.einsum("nchw,nhw->nc", x, x[:, 0].sigmoid()),
    "products": lambda x: torch.addmm(STORED[0], pooled(x), STORED) + pooled(x).mm(STORED),
    "from the left": lambda x: (STORED.T @ pooled(x).T).T,
    "one score": lambda x: pooled(x) @ STORED[:, 0],
    "pointwise conv1d": lambda x: F.conv1d(x.flatten(2), STORED.T[..., None]).relu().mean(2),
    "conv1d head": lambda x: F.conv1d(pooled(x)[..., None], STORED.T[..., None]),
    "conv1d of a row": lambda x: F.conv1d(x.mean(2), STORED[None], padding=2).amax(2),
    "conv1d of a column": lambda x: F.conv1d(x.mean(3), STORED[None], stride=2, padding=1).sum(2),
    "pool1d": lambda x: F.adaptive_avg_pool1d(x.flatten(2), 1).squeeze(),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_operations_that_are_composed_of_the_graphs_own(name):
    model = lived_in(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), Apply(CASES[name])), IMAGES)
    fresh = torch.randn(2, 3, 6, 6)
    assert relative_error(prunery.compact(model, IMAGES)(fresh), model(fresh)) < 1e-4


@pytest.mark.parametrize("name", ["pasted", "coordinates", "gem", "where"])
@torch.no_grad()
def test_the_engine_runs_them(name):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), Apply(CASES[name]))
    engine, fresh = prunery.Engine(prunery.save(model, IMAGES, "m")), torch.randn(2, 3, 6, 6)
    assert relative_error(engine(fresh.numpy()), model(fresh)) < 1e-4


def test_no_pad_of_zeros_feeds_a_pool_in_onnx():
    model = nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(3))
    proto = to_onnx(ModelFile(capture(model, IMAGES)))
    onnx.checker.check_model(proto)
    assert [node.op_type for node in proto.graph.node][-3:-1] == ["Gather", "MaxPool"]
