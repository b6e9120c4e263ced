"""Random int16 classifiers that use all that a board runs, and running their exports here."""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from prunery.compress.quantization.calibrate import calibrate
from prunery.compress.quantization.int16 import to_int16
from prunery.export.board.board_export import board_export
from prunery.export.destination import write_files
from prunery.export.to_torch import to_torch
from prunery.importers.capture.capture import capture
from prunery_runtime.graph.confidence import Confidence
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model
from prunery_runtime.graph.shrink import shrink
from prunery_runtime.images.preprocess import PIXELS, RESAMPLINGS, Preprocess
from tests.export.building import run_c
from tests.helpers import lived_in
from tests.nets import Apply, conv_bn, head, random_block

# The arena starts dirty and is exactly as large as the header says.
RUNNER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "c/model.h"
static uint8_t pixels[MODEL_HEIGHT * MODEL_WIDTH * MODEL_CHANNELS];
static float found[MODEL_CLASSES + 4];
int main(void) {
    const model_frame frame = {
        pixels, MODEL_WIDTH, MODEL_HEIGHT, MODEL_CHANNELS == 1 ? MODEL_GREY : MODEL_RGB888, 0};
    void *arena = malloc(MODEL_ARENA_BYTES);
    model_answer answer;
    for (int dirt = 0x80; fread(pixels, sizeof pixels, 1, stdin); dirt ^= 0xff) {
        memset(arena, dirt, MODEL_ARENA_BYTES);
        found[0] = (float)model_predict(pixels, found + 4, arena);
        model_classify(&frame, &answer, arena);
        found[1] = (float)answer.index, found[2] = (float)answer.sure;
        found[3] = (float)answer.per_mille;
        fwrite(found, sizeof found, 1, stdout);
    }
    free(arena);
    return 0;
}
"""
_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Sigmoid, nn.SiLU, nn.Tanh),
    *(nn.Hardswish, nn.Hardsigmoid, nn.GELU, nn.Mish),
)


def _random_layer(draw, channels, height, width):
    pick, order = draw.choice, torch.randperm(channels)
    groups = pick([g for g in range(1, channels + 1) if channels % g == 0])
    window, stride = draw.randint(1, min(height, width, 4)), (pick([1, 2, 3]), pick([1, 2, 5]))
    kernel, dilation = (
        (draw.randint(1, min(height, 5)), draw.randint(1, min(width, 5))),
        pick([1, 2]),
    )
    padding = tuple(k // 2 * dilation + pick([0, 0, 1]) for k in kernel)

    def same():
        return conv_bn(channels, channels, pick([1, 3]))[: pick([2, 3])]

    options = [
        lambda: conv_bn(channels, draw.randint(2, 20), pick([1, 3, 7]), stride=pick([1, 1, 2])),
        lambda: nn.Conv2d(
            channels, groups * pick([1, 2, 3]), kernel, pick([1, stride]), padding, dilation, groups
        ),
        lambda: nn.Sequential(same()[:2], pick(_ACTIVATIONS)()),
        lambda: pick([*_ACTIVATIONS, lambda: nn.PReLU(channels)])(),
        lambda: nn.BatchNorm2d(channels),
        lambda: nn.MaxPool2d(window, stride, pick([0, window // 2]), ceil_mode=pick([False, True])),
        lambda: nn.AvgPool2d(window, stride, pick([0, window // 2])),
        lambda: nn.ZeroPad2d([draw.randint(0, 2) for _ in range(4)]),
        lambda: Apply(lambda x, a, b: F.relu(F.relu(x + a(x)) - b(x)), same(), same()),
        lambda: Apply(lambda x, a, b: F.relu(x + b(a(x))), same(), same()),
        lambda: Apply(lambda x, a: torch.cat([x, a(x), x], 1), same()),
        lambda: Apply(lambda x, a: x * a(x).sigmoid() + x.mean((2, 3), keepdim=True), same()),
        lambda: Apply(lambda x: F.pad(x[:, order][:, :, ::2, ::2], (0, 0, 0, 0, 1, 2))),
        *[lambda: random_block(draw, channels)] * 3,
    ]
    return pick(options)()


def pictures(shape, count, seed=0):
    """Smooth ones of unlike colours, as NCHW bytes."""
    random = torch.Generator().manual_seed(seed)
    coarse = torch.rand(count, shape[0], 3, 3, generator=random)
    coarse = (coarse + torch.rand(count, shape[0], 1, 1, generator=random)) * 0.4
    noise = 0.2 * torch.rand(count, *shape, generator=random)
    return (255 * (F.interpolate(coarse, shape[1:], mode="bilinear") + noise)).byte().numpy()


def as_int16(module, pixels, preprocess, every_third_finer=False):
    images = torch.from_numpy(preprocess.normalise(pixels))
    graph = shrink(capture(module, images))
    convs = [number for number, node in enumerate(graph.nodes) if node.op == "conv"]
    model = ModelFile(graph, None, preprocess, confidence=Confidence(0.8, 0.55, 4))
    return to_int16(model, calibrate(graph, [images]), convs[::3] if every_third_finer else ())


@torch.no_grad()
def random_board_model(number):
    """With pictures whose answers clearly differ, so that every kernel has a part in them."""
    for seed in itertools.count(1000 * number):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        shape = draw.choice([1, 3, 3]), draw.randint(4, 40), draw.randint(4, 40)
        preprocess = PIXELS["imagenet"] if shape[0] == 3 else Preprocess((0.3,), (0.2,))
        if number % 3 == 2:
            resize, resample = draw.choice([None, (44,), (50, 30)]), draw.choice(RESAMPLINGS)
            preprocess = replace(preprocess, resize=resize, resample=resample)
        pixels = pictures(shape, 8, seed)
        x = images = torch.from_numpy(preprocess.normalise(pixels))
        layers = [conv_bn(shape[0], draw.randint(3, 16), stride=draw.choice([1, 2])).eval()]
        for _ in range(draw.randint(2, 6)):
            x = layers[-1](x)
            layers.append(_random_layer(draw, *x.shape[1:]).eval())
        x, classes = layers[-1](x), draw.choice([1, 2, 5, 9])
        flat = nn.Sequential(nn.LeakyReLU(), nn.Flatten(), nn.Linear(x[0].numel(), classes))
        module = nn.Sequential(*layers, draw.choice([head(x.shape[1], classes)] * 2 + [flat]))
        for weight in (each for each in module.parameters() if each.ndim in (2, 4)):
            weight *= torch.rand_like(weight) < draw.choice([1, 1, 0.5, 0.3, 0.1])
            weight[torch.rand(len(weight)) < draw.choice([0, 0, 0.3])] = 0
        logits, last = lived_in(module, images)(images), module[-1][-1]
        if (spread := logits.std(0).mean()) > 0.1 * (logits - last.bias).abs().max():
            last.bias -= logits.mean(0)
            for parameter in last.parameters():
                parameter /= spread
            return as_int16(module, pixels, preprocess, number % 4 == 3), pixels


def without_resizing(model):
    """A frame of its own size is then taken as it is."""
    return replace(model, preprocess=replace(model.preprocess, resize=None, resample=None))


@torch.no_grad()
def float_logits(model, pixels):
    """From torch, with the model's rounded weights."""
    write_model(model, "m")
    return to_torch(read_model("m").graph)(
        torch.from_numpy(model.preprocess.normalise(pixels))
    ).numpy()


def run_here(program, pixels, compiler):
    """For each picture: predict's class, classify's answer, and predict's probabilities."""
    write_files(Path("c"), board_export(program))
    printed = run_c(compiler, RUNNER, pixels.transpose(0, 2, 3, 1).tobytes())
    return np.frombuffer(printed, np.float32).reshape(len(pixels), -1)
