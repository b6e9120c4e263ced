import base64
import json
import re
import shlex
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from prunery.runs.settings.run import Start
from prunery.train.recipes.registry import settings_for

ROOT = Path(__file__).parent.parent
TINY = "--arch tests.nets:tiny --batch-size 16 --seed 1 --no-tensorboard"

TORCHVISION = """resnet18 resnet50 resnext50_32x4d vgg11 vgg11_bn mobilenet_v2 mobilenet_v3_small
efficientnet_b0 densenet121 squeezenet1_1 shufflenet_v2_x1_0 regnet_y_400mf mnasnet0_5 googlenet
convnext_tiny alexnet""".split()
TIMM = """resnet26d seresnet18 ecaresnet26t res2net50_26w_4s ghostnet_100 mobilenetv4_conv_small
tf_efficientnet_lite0 repvgg_a0 rexnet_100 dla34 cspresnet50 convnext_atto hrnet_w18_small
resnest14d""".split()
ZOO = [f"torchvision:{name}" for name in TORCHVISION] + [f"timm:{name}" for name in TIMM]


@torch.no_grad()
def lived_in(model, images):
    """Biases, scales and statistics that are not the defaults, and that keep the signal alive."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.squeeze().ndim == 1:
            parameter.uniform_(0.4, 1.0)
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm2d | nn.BatchNorm1d)]
    model.eval()
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    model(images)
    for norm in norms:
        norm.running_var.add_(0.2)
    return model.eval()


def relative_error(actual, expected):
    actual, expected = (np.asarray(torch.as_tensor(x).detach()) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-6)


def blobs(train=180, test=61):
    """Noisy 8x8 images in three classes, each brighter in one colour."""
    random = np.random.default_rng(0)
    arrays = {"classes": np.array(["red", "green", "blue"])}
    for part, count in (("train", train), ("test", test)):
        labels = np.arange(count) % 3
        images = random.integers(0, 160, (count, 8, 8, 3)) + 90 * np.eye(3)[labels][:, None, None]
        arrays |= {f"x_{part}": images.astype(np.uint8), f"y_{part}": labels}
    return arrays


def write_folder(root, splits=(("train", "train"), ("test", "test")), classes=None):
    arrays = blobs(60, 15)
    for folder, part in splits:
        for number, (image, label) in enumerate(
            zip(arrays[f"x_{part}"], arrays[f"y_{part}"], strict=True)
        ):
            path = Path(root, folder, (classes or arrays["classes"])[label], f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return Path(root)


def resolved(command, values):
    """A run's settings, for a new convolutional net."""
    return settings_for(command, values).resolve(Start())


def result_of(folder):
    return json.loads(Path(folder, "result.json").read_text())


def follow_next_step(cli, printed, status=0):
    """Run the command under `Next:` as a shell would. Gives what its last part printed."""
    (line,) = re.findall(r"^Next: .*\n  (prunery .*)$", printed, re.M)
    return [cli(shlex.split(each)[1:], status) for each in line.split(" && ")][-1]


def metrics_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def words_in_plots(folder):
    """For each plot on the page. Matplotlib writes a comment beside every text that it draws."""
    plots = re.findall(r"svg\+xml;base64,([^\"]+)", Path(folder, "report.html").read_text())
    return [set(re.findall("<!-- (.*) -->", base64.b64decode(each).decode())) for each in plots]


def weights_of(model):
    layers = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    return torch.cat([layer.weight.detach().flatten() for layer in layers])
