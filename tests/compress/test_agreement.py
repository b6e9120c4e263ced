"""A quantised model gives its float twin's answers, or is not written."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import prunery
from prunery.compress.quantization import int16, mixed_int8
from prunery.compress.quantization.agreement import FloatReference, QuantizationError, Samples
from prunery.importers.capture.capture import capture
from prunery_runtime.engine.engine import Engine
from prunery_runtime.engine.lowering import integers
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile, read_model
from prunery_runtime.graph.shrink import shrink
from tests.export.building import examples
from tests.helpers import blobs, lived_in, relative_error
from tests.nets import Apply, conv_bn, head, tiny
from tests.runtime.engine.cases import saved_as_int16

PLAIN = {"mean": 0, "std": 1}


def smooth(count, side=8):
    return nn.functional.interpolate(torch.rand(count, 3, 3, 3), side, mode="bilinear")


@torch.no_grad()
def strongest_colour(*between, sign=1):
    """The class is the colour with the largest mean."""
    first, last = nn.Conv2d(3, 3, 1), head(3)
    first.weight.copy_(sign * torch.eye(3)[..., None, None])
    first.bias.fill_(sign < 0)
    last[2].weight.copy_(30 * sign * torch.eye(3))
    last[2].bias.zero_()
    return nn.Sequential(first, nn.ReLU(), *between, last).eval()


@pytest.mark.parametrize(
    ("level", "sign", "preprocess"), [(0, 1, PLAIN), (0, 1, None), (0.98, -1, PLAIN)]
)
@torch.no_grad()
def test_sure_answers_hold_in_light_that_calibration_never_saw(level, sign, preprocess):
    model, dull = strongest_colour(sign=sign), level + 0.02 * smooth(128)
    engine = prunery.Engine(prunery.save(model, dull, "m", None, preprocess, quantize="int16"))
    photos = (4 * smooth(200) - 1.5).clamp(0, 1)
    chances, answers = model(photos).softmax(1).max(1)
    sure = (chances > 0.9).numpy()
    assert sure.sum() > 100 and not read_model("m").ranges.in_float32
    assert (engine(photos.numpy()).argmax(1) == answers.numpy())[sure].all()


@torch.no_grad()
def test_a_channel_that_slept_behind_its_hard_swish_may_wake():
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Hardswish(), nn.Conv2d(2, 2, 1), head(2))
    # Only a red far past white wakes the first channel.
    model[0].weight[0, :, 0, 0], model[0].bias[0] = torch.tensor([10.0, 0, 0]), -14
    model[0].bias[1], model[2].weight[:, 1] = 10, 1
    engine = prunery.Engine(prunery.save(model, smooth(128), "m", None, PLAIN, quantize="int16"))
    red = torch.tensor([2.2, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 8, 8)
    assert relative_error(engine(red.numpy()), model(red)) < 0.02


@torch.no_grad()
def test_a_layer_keeps_its_precision_before_a_residual_stream_that_grows(monkeypatch):
    long_rows, loud = nn.Conv2d(96, 96, 1), nn.Conv2d(96, 96, 1, groups=96)
    loud.bias.fill_(200)
    # A denser layer takes exact dot products, and has no products to round.
    long_rows.weight *= torch.rand_like(long_rows.weight) < 0.6
    blocks = [Apply(lambda x, layer: x + layer(x.tanh()), each) for each in (long_rows, loud)]
    model, images = nn.Sequential(nn.Conv2d(3, 96, 1), *blocks), smooth(8)
    path = saved_as_int16(model, images)
    apart, expected = prunery.Engine(path)(images.numpy()), prunery.load(path)(images)
    monkeypatch.setattr(integers, "_BITS_APART", np.inf)
    together = prunery.Engine(path)(images.numpy())
    assert relative_error(apart, expected) < relative_error(together, expected) / 2


@torch.no_grad()
def test_only_the_noisy_layer_gets_more_bits():
    """One large weight on a channel that is all but zero leaves no bits for the rest of its row."""
    images = smooth(128)
    model = lived_in(nn.Sequential(conv_bn(3, 8), conv_bn(8, 8), conv_bn(8, 8), head(8)), images)
    model[0][1].weight[0], model[0][1].bias[0], model[1][0].weight[:, 0, 1, 1] = 1e-4, 0, 60
    model[3][2].weight *= 5
    file, batch = ModelFile(shrink(capture(model, images))), images.numpy()
    found = int16.quantize(file, Samples(lambda: [batch], lambda: [batch], batch))
    assert (found.weights_16bit, found.in_float32) == (["1.0"], [])
    assert relative_error(Engine(found.model, 1)(batch), model(images)) < 0.02


@pytest.mark.parametrize(
    ("margin", "shifts", "fault"),
    [
        (0.01, [-0.02] * 3, ""),
        (0.01, [-0.02] * 4, "loses 2.00 points"),
        (0.01, [-0.02] * 7, "changes 7 of 200"),
        (1, [-2], "moves by 46 points"),
        (1, [0.2] * 190, "move by 3.6 points on average"),
        (1, [np.nan], "outputs are off"),
    ],
)
def test_near_ties_may_fall_either_way_and_little_else_may_change(margin, shifts, fault):
    """Each image is its own number, and the one logit is looked up."""
    images, logits = np.arange(200.0).reshape(-1, 1, 1, 1) + 2, np.full(202, margin, float)
    logits[-1] = 20
    checks = Samples(list, lambda: [images], images, np.ones(200))
    model = ModelFile(Graph([1, 1, 1]), preprocess=prunery.Preprocess())
    twin = FloatReference(model, lambda x: logits[x.astype(int)[:, 0, 0]], checks, int16.TOLERANCES)
    moved = logits + np.pad(shifts, (2, 200 - len(shifts)))
    found = twin.judge(lambda x: moved[x.astype(int)[:, 0, 0]]).fault
    assert fault in found and bool(fault) == bool(found)


def test_what_cannot_agree_is_not_written(cli, npz, pruned_run, monkeypatch):
    for module in (int16, mixed_int8):
        monkeypatch.setattr(module, "TOLERANCES", replace(module.TOLERANCES, logit_error=0))
    with pytest.raises(QuantizationError, match="float32 sums in every layer"):
        prunery.save(tiny(), smooth(8), "m", quantize="int16")
    assert "int16 does not suit" in cli(f"quantize {pruned_run} --dataset {npz} --out m", 2).err
    words = f"export {pruned_run} --quantize int8 --dataset {npz} --out m.onnx"
    assert "int8 does not suit" in cli(words, 2).err
    assert not list(Path().iterdir())


@torch.no_grad()
def test_int8_leaves_in_float32_the_layers_that_would_ruin_it(cli, npz, capsys):
    """One loud channel takes the whole range that it shares with the others."""
    loud, quiet = nn.Conv2d(3, 3, 1, groups=3, bias=False), nn.Conv2d(3, 3, 1, groups=3, bias=False)
    loud.weight[:, 0, 0, 0] = torch.tensor([1000.0, 1, 1])
    quiet.weight.copy_(1 / loud.weight)
    mixing = nn.Conv2d(3, 3, 3, padding=1, bias=False)
    nn.init.dirac_(mixing.weight)
    model, arrays = strongest_colour(loud, nn.ReLU(), quiet, nn.ReLU(), mixing), blobs()
    prunery.save(model, smooth(2), "m", arrays["classes"], PLAIN)
    result = json.loads(
        cli(f"export m --quantize int8 --dataset {npz} --out model.onnx --json").out
    )
    assert {"2", "4"} <= set(result["in_float32"]) and "6" not in result["in_float32"]
    feed = {"images": np.float32(arrays["x_test"].transpose(0, 3, 1, 2) / 255)}
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, feed)
    assert (logits.argmax(1) == arrays["y_test"]).all()
    Image.fromarray(arrays["x_test"][1]).save("photo.png")
    exec(examples("ONNX")[1], {})
    assert capsys.readouterr().out == "green 100%\n"
