"""Model files for the exports, each with a batch."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F

import prunery
from prunery.compress.quantization.calibrate import calibrate
from prunery.compress.quantization.int16 import to_int16
from prunery.importers.capture.capture import capture
from prunery_runtime.graph.model_file import ModelFile, write_model
from prunery_runtime.graph.shrink import shrink
from tests.helpers import lived_in
from tests.nets import Apply, conv_bn, head
from tests.runtime.engine.cases import live_model, saved_as_int16

FORMATS = ("RGB888", "RGB565", "RGB565_LE", "GREY")
HOSTILE = ['"); exit(1); //', "a\\", "*/ ??/ %s\n#error\t7", "</script><b>é猫🌷", "{{ name }}"]


def random_file(seed):
    """One in three is float32, and one in four has wide layers."""
    model, images = live_model(seed)
    if seed % 3:
        return saved_as_int16(model, images, every_other_in_float32=seed % 4 == 0), images.numpy()
    return prunery.save(model, images, "m"), images.numpy()


def transformer_file(quantize="int16"):
    model = VisionTransformer(12, 4, embed_dim=12, depth=1, num_heads=2, num_classes=3).eval()
    images = torch.randn(2, 3, 12, 12)
    # As it starts, attention is even, and would hide any fault.
    nn.init.normal_(model.blocks[0].attn.qkv.weight, std=0.5)
    save = saved_as_int16 if quantize == "int16" else prunery.save
    return save(model, images, "m"), images.numpy()


@torch.no_grad()
def every_packing_file():
    """A merged shortcut, a 16-bit layer, a wide one, weights in parts, and gaps over 254."""
    main = nn.Sequential(conv_bn(8, 70, stride=2), conv_bn(70, 12)[:2])
    block = Apply(lambda x, a, b: F.relu(a(x) + b(x)), main, conv_bn(8, 12, 1, stride=2)[:2])
    model = nn.Sequential(conv_bn(3, 8), block, conv_bn(12, 9), conv_bn(9, 9), head(9))
    images = torch.randn(3, 3, 10, 10)
    main[1][0].weight[0, 1:-1] = 0
    graph = shrink(capture(lived_in(model, images), images))
    convs = [number for number, node in enumerate(graph.nodes) if node.op == "conv"]
    file = to_int16(ModelFile(graph), calibrate(graph, [images]), convs[-3:-2], convs[-2:-1])
    # An input with far too wide a range needs weights above 1.
    exponents = file.ranges.exponents | {0: file.ranges.exponents[0] + 5}
    write_model(replace(file, ranges=replace(file.ranges, exponents=exponents)), "m")
    return "m", images.numpy()


def classifier_file(outputs, *ending, path="m"):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 6, outputs), *ending)
    preprocess = {"mean": (0.4, 0.5, 0.6), "std": 0.1}
    return prunery.save(model, torch.randn(2, 3, 4, 6), path, HOSTILE[:outputs], preprocess)


def as_frame(rgb, kind, gap=0):
    """A frame's five facts and its pixels, and the picture that it stands for."""
    height, width, _ = rgb.shape
    if kind == "GREY":
        stored, shown = rgb[..., 1], rgb[..., [1, 1, 1]]
    elif kind == "RGB888":
        stored = shown = rgb
    else:
        bits = np.array([5, 6, 5])
        fields = rgb >> (8 - bits)
        stored = (fields << [11, 5, 0]).sum(2).astype("<u2" if kind.endswith("LE") else ">u2")
        shown = ((fields + 0.5) * 2 ** (8 - bits)).astype(np.uint8)
    rows = [row.tobytes() for row in stored]
    pixels = (b"\xaa" * gap).join(rows)
    facts = [width, height, FORMATS.index(kind), gap and len(rows[0]) + gap, len(pixels)]
    return np.int32(facts).tobytes() + pixels, Image.fromarray(shown)
