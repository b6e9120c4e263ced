"""GoogLeNet's and Inception's `transform_input`, which changes the answers and is in no state dict.

torchvision turns it on with its ImageNet weights, so it is on in all that was fine-tuned from them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from prunery.terminal import say
from prunery_runtime.errors import PruneryError

ARCHS = ("torchvision:googlenet", "torchvision:inception_v3")


@torch.no_grad()
def infer_transform_input(model: Any, images: Tensor) -> None:
    """Take the setting under which the first BatchNorm meets the variance that it remembers.

    The two settings are a factor of five apart.
    """
    stem = next(model.children())

    def mismatch(on: bool) -> float:
        model.transform_input = on
        variance = stem.conv(model._transform_input(images)).var((0, 2, 3))
        eps = stem.bn.eps * 1e-6
        return float(((variance + eps) / (stem.bn.running_var + eps)).log().median().abs())

    (nearer, on), (farther, _) = sorted((mismatch(each), each) for each in (False, True))
    if not 2 * nearer < farther:
        raise PruneryError(
            "The weights' statistics do not show whether the model was trained with "
            "transform_input. Check --mean and --std, or build the model in a function and give "
            "--arch package.module:function."
        )
    model.transform_input = on
    say(f"The weights' statistics suit transform_input={on}, so that is taken.")


@torch.no_grad()
def match_transform_input(model: Any, served: nn.Module, images: Tensor) -> None:
    """Take the setting under which the model answers as its model file does."""

    def distance(on: bool) -> float:
        model.transform_input = on
        return float((model(images) - served(images)).abs().max())

    model.transform_input = min((False, True), key=distance)
