"""The ResNet family of He et al., with its pre-activation versions."""

from torch import Tensor, nn
from torch.nn import functional

THREE_STAGE_DEPTHS = (20, 32, 44, 56, 110, 1202)
FOUR_STAGE_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
DEPTHS = (*THREE_STAGE_DEPTHS, *FOUR_STAGE_BLOCKS)
NAMES = tuple(f"{kind}resnet{depth}" for kind in ("", "pre") for depth in DEPTHS)
LARGEST_SMALL_IMAGE = 96


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class PaddedShortcut(nn.Module):
    """Every second pixel, with zero channels added equally on both sides."""

    def __init__(self, added: int) -> None:
        super().__init__()
        self.each_side = added // 2

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            # A slice's gradient is laid out in the order of its axes, and a channels-first one
            # would slow the backward pass of every layer below.
            pixels = x.permute(0, 2, 3, 1)[:, ::2, ::2]
            return functional.pad(pixels, (self.each_side, self.each_side)).permute(0, 3, 1, 2)
        return functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.each_side, self.each_side))


class Block(nn.Module):
    """A basic or bottleneck block. Its layers have torchvision's names, so state dicts carry."""

    def __init__(self, convs: list[nn.Conv2d], downsample: nn.Module | None, preact: bool) -> None:
        super().__init__()
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            width = conv.in_channels if preact else conv.out_channels
            self.add_module(f"bn{number}", nn.BatchNorm2d(width))
        self.downsample = downsample
        self.preact = preact
        self.depth = len(convs)

    def forward(self, x: Tensor) -> Tensor:
        out = x
        for number in range(1, self.depth + 1):
            conv, norm = getattr(self, f"conv{number}"), getattr(self, f"bn{number}")
            if self.preact:
                out = norm(out).relu_()
                # A projection reads the activated input; an identity must stay clean.
                if number == 1 and isinstance(self.downsample, nn.Sequential):
                    x = out
                out = conv(out)
            else:
                out = norm(conv(out.relu_() if number > 1 else out))
        out += x if self.downsample is None else self.downsample(x)
        return out if self.preact else out.relu_()


class ResNet(nn.Module):
    def __init__(
        self,
        depth: int,
        classes: int = 10,
        channels: int = 3,
        *,
        preact: bool = False,
        large_images: bool = False,
    ) -> None:
        super().__init__()
        four_stages = depth in FOUR_STAGE_BLOCKS
        counts = FOUR_STAGE_BLOCKS[depth] if four_stages else ((depth - 2) // 6,) * 3
        base = inputs = 64 if four_stages else 16
        large_stem = large_images and four_stages
        self.conv1 = _conv(channels, base, 7, 2) if large_stem else _conv(channels, base, 3)
        self.bn1 = None if preact and not large_stem else nn.BatchNorm2d(base)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if large_stem else nn.Identity()
        self.stages = len(counts)
        for stage, count in enumerate(counts):
            blocks = []
            for number in range(count):
                stride = 2 if stage and not number else 1
                convs = _branch(inputs, base << stage, stride, four_stages and depth >= 50)
                outputs = convs[-1].out_channels
                shortcut = _shortcut(inputs, outputs, stride, four_stages, preact)
                blocks.append(Block(convs, shortcut, preact))
                inputs = outputs
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.final_bn = nn.BatchNorm2d(inputs) if preact else None
        self.fc = nn.Linear(inputs, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        x = self.maxpool(x if self.bn1 is None else self.bn1(x).relu_())
        for stage in range(self.stages):
            x = getattr(self, f"layer{stage + 1}")(x)
        x = x if self.final_bn is None else self.final_bn(x).relu_()
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def _branch(inputs: int, width: int, stride: int, bottleneck: bool) -> list[nn.Conv2d]:
    if bottleneck:
        return [_conv(inputs, width, 1), _conv(width, width, 3, stride), _conv(width, 4 * width, 1)]
    return [_conv(inputs, width, 3, stride), _conv(width, width, 3)]


def _shortcut(
    inputs: int, outputs: int, stride: int, project: bool, preact: bool
) -> nn.Module | None:
    if stride == 1 and inputs == outputs:
        return None
    if not project:
        return PaddedShortcut(outputs - inputs)
    norm = [] if preact else [nn.BatchNorm2d(outputs)]
    return nn.Sequential(_conv(inputs, outputs, 1, stride), *norm)
