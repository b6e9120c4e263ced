"""Looking into a model, and changing its two ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from prunery_runtime.errors import PruneryError


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which every module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def weighted_layers(model: nn.Module) -> dict[str, nn.Module]:
    """An nn.MultiheadAttention stands for its packed projection of queries, keys and values."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear)
        or (isinstance(layer, nn.MultiheadAttention) and layer.in_proj_weight is not None)
    }


def weight_name(layer: nn.Module) -> str:
    return "in_proj_weight" if isinstance(layer, nn.MultiheadAttention) else "weight"


def layer_name(weight: str) -> str:
    return weight.removesuffix(".weight").removesuffix(".in_proj_weight")


def input_channels(model: nn.Module) -> int | None:
    """What the first layer takes, if it is a convolution of grey or colour pictures."""
    first = next(iter(weighted_layers(model).values()), None)
    return (
        first.in_channels if isinstance(first, nn.Conv2d) and first.in_channels in (1, 3) else None
    )


def shrink_stem(model: nn.Module) -> None:
    """BaCP's changes for small images: a large stem becomes a new 3x3, and its stride 1."""
    name, stem = next(iter(weighted_layers(model).items()))
    if not isinstance(stem, nn.Conv2d):
        raise PruneryError("--small-stem needs a model that starts with a convolution.")
    if stem.kernel_size[0] > 3:
        smaller = nn.Conv2d(
            stem.in_channels, stem.out_channels, 3, 1, 1, bias=stem.bias is not None
        )
        model.set_submodule(name, smaller)
    else:
        stem.stride = (1, 1)


def logits_and_features(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """The features are what the classifier, the last layer to run, reads."""
    latest: dict[str, Tensor] = {}

    def note(_layer: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        latest["read"] = (*inputs, *named.values())[0]

    hooks = [
        layer.register_forward_pre_hook(note, with_kwargs=True)
        for layer in weighted_layers(model).values()
    ]
    try:
        logits = model(images)
    finally:
        for hook in hooks:
            hook.remove()
    features = latest["read"]
    return logits, features.mean((2, 3)) if features.ndim == 4 else features


class Backbone(nn.Module):
    """A classifier that returns its features."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits_and_features(self.model, images)[1]
