"""Small models for the tests, and seeded random ones that use every operation."""

import random

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers import lived_in


class Apply(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def conv_bn(inputs, outputs, kernel=3, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def head(channels, classes=3):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def tiny(num_classes=3):
    block = Apply(lambda x, branch: x + branch(x), conv_bn(8, 8, bias=False))
    return nn.Sequential(conv_bn(3, 8, bias=False), block, nn.Dropout(0.05), head(8, num_classes))


def flattens_with_view():
    return nn.Sequential(conv_bn(1, 4), Apply(lambda x: x.view(len(x), -1)), nn.Linear(256, 3))


def attention():
    mix = Apply(lambda x: (x.flatten(2) @ x.flatten(2).transpose(1, 2))[:, :, :, None])
    return nn.Sequential(conv_bn(3, 4), mix, head(4))


def _random_layer(draw, channels, height, width):
    pick = draw.choice
    groups = pick([g for g in range(1, channels + 1) if channels % g == 0])
    side = min(height, width)
    window, stride = draw.randint(1, min(side, 4)), (pick([1, 2, 3]), pick([1, 2, 5]))
    pooling = {
        "stride": stride,
        "padding": pick([0, window // 2]),
        "ceil_mode": pick([False, True]),
    }
    kernel, dilation = (
        (draw.randint(1, min(height, 5)), draw.randint(1, min(width, 5))),
        pick([1, 1, 2]),
    )
    padding = tuple(k // 2 * dilation + pick([0, 0, 1]) for k in kernel)
    size = draw.randint(1, 9), draw.randint(1, 9)
    activations = [
        nn.ReLU(),
        nn.ReLU6(),
        nn.LeakyReLU(0.1),
        nn.ELU(),
        nn.Sigmoid(),
        nn.SiLU(),
        nn.Tanh(),
    ]
    activations += [
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.Mish(),
        nn.PReLU(channels),
    ]
    order = torch.randperm(channels)

    def same():
        return conv_bn(channels, channels, pick([1, 3]))

    options = [
        lambda: conv_bn(channels, draw.randint(1, 20), pick([1, 3, 7]), stride=pick([1, 1, 2])),
        lambda: nn.Conv2d(
            channels, groups * pick([1, 2, 3]), kernel, pick([1, stride]), padding, dilation, groups
        ),
        lambda: nn.Conv2d(channels, 5, kernel, padding=pick(["same", "valid"])),
        lambda: nn.Conv2d(
            channels, 6, 3, padding=1, padding_mode="reflect" if side > 1 else "replicate"
        ),
        lambda: pick(activations),
        lambda: nn.BatchNorm2d(channels),
        lambda: nn.MaxPool2d(window, **pooling),
        lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(window, **pooling)),
        lambda: nn.AvgPool2d(window, count_include_pad=pick([False, True]), **pooling),
        lambda: pick([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])(size),
        lambda: nn.Upsample(size, mode="bilinear", align_corners=pick([False, True])),
        lambda: nn.Upsample(size),
        lambda: nn.ConstantPad2d([draw.randint(0, 2) for _ in range(4)], pick([0.0, 1.5])),
        lambda: Apply(
            lambda x, a, b, c: F.relu(F.relu(F.relu(x + a(x)) + b(x)) - c(x)),
            same(),
            same(),
            same(),
        ),
        lambda: Apply(lambda x, a, b: F.relu(a(x) + b(x)), same()[:2], same()[:2]),
        lambda: Apply(lambda x, a: torch.cat([x, a(x), x], 1), same()),
        lambda: Apply(lambda x, a: x * a(x.mean((2, 3), keepdim=True)).sigmoid(), same()),
        lambda: Apply(lambda x: x * x.amax(1, keepdim=True).tanh() + x.mean(1, keepdim=True)),
        lambda: Apply(lambda x: F.pad(x[:, order][:, :, ::2, ::2], (0, 0, 0, 0, 1, 2))),
        lambda: Apply(lambda x: torch.maximum(x, -x) / (1 + (x.abs() + 1).sqrt().log().exp())),
        lambda: Apply(
            lambda x, norm: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
            nn.LayerNorm(channels, 0.1),
        ),
        lambda: nn.GroupNorm(groups, channels, 0.1),
        lambda: pick([nn.Softmax, nn.LogSoftmax])(1),
        lambda: Apply(
            lambda x, c: x * c(x.mean((2, 3))[:, None])[:, 0, :, None, None],
            nn.Conv1d(1, 1, 3, padding=1),
        ),
    ]
    return pick(options)()


@torch.no_grad()
def random_model(seed):
    """A model with zeros in weights and in whole filters, and a batch for it."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    images = x = torch.randn(3, draw.randint(1, 4), draw.randint(1, 30), draw.randint(1, 30))
    layers = []
    for _ in range(draw.randint(2, 7)):
        layers.append(_random_layer(draw, *x.shape[1:]).eval())
        x = layers[-1](x)
    endings = [[], [head(x.shape[1])], [nn.Flatten(), nn.Linear(x[0].numel(), 4)]]
    model = lived_in(nn.Sequential(*layers, *draw.choice(endings)), images)
    for weight in (each for each in model.parameters() if each.ndim in (2, 4)):
        weight *= torch.rand_like(weight) < draw.choice([1, 1, 0.3, 0.05, 0])
        weight[torch.rand(len(weight)) < draw.choice([0, 0.4])] = 0
    return model, images


def random_block(draw, channels):
    """An inverted residual, with every choice that the engine has a kernel or a layout for."""
    pick, wide = draw.choice, draw.choice([9, 24, 70, 90])
    activation = pick([nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU])
    kernel, stride = pick([3, 3, 5, 5, 7, (3, 5), 2]), pick([1, 1, 2, (2, 1)])
    dilation, times = pick([1, 1, 1, 2]), pick([1, 1, 1, 2])
    padding = [k // 2 * dilation for k in (kernel if isinstance(kernel, tuple) else (kernel,) * 2)]
    window = nn.Conv2d(wide, times * wide, kernel, stride, padding, dilation, groups=wide)
    layers = [*conv_bn(channels, wide, pick([1, 1, 3]))[:2], activation()]
    wide *= times
    layers += [window, nn.BatchNorm2d(wide), activation()]
    if pick([False, True]):
        gate = [nn.Conv2d(wide, 7, 1), activation(), nn.Conv2d(7, wide, 1)]
        gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate, pick([nn.Sigmoid, nn.Hardsigmoid])())
        layers.append(Apply(lambda x, gate: x * gate(x), gate))
    branch = nn.Sequential(*layers, *conv_bn(wide, channels, 1)[:2])
    return Apply(lambda x, b: x + b(x), branch) if stride == 1 and kernel != 2 else branch


@torch.no_grad()
def random_depthwise_model(seed):
    """Wide enough for dot products, with some layers sparse, and a batch for it."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    images = torch.randn(3, 3, draw.choice([4, 5, 8, 10, 19]), draw.choice([4, 5, 8, 10, 16, 37]))
    channels = draw.choice([8, 45, 45])
    blocks = [random_block(draw, channels) for _ in range(2)]
    top = Apply(lambda x, a, b: a(x).relu() + b(x), nn.Linear(70, 70), nn.Linear(70, 70))
    layers = (
        conv_bn(3, channels),
        *blocks,
        head(channels, 70),
        nn.Hardswish(),
        top,
        nn.Linear(70, 3),
    )
    model = nn.Sequential(*layers)
    for weight in (each for each in model.parameters() if each.ndim in (2, 4)):
        if weight.shape[1] > 3 and draw.random() < 0.25:
            weight *= 2 * (torch.rand_like(weight) < 0.3)
    return lived_in(model, images), images
