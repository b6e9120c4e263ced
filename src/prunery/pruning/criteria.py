"""Scores for weights: the lowest are pruned."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from prunery.importers.models.surgery import evaluating, weighted_layers

Criterion = Callable[[str, Tensor], Tensor]
# Idle weights keep their order, for when there is room for some of them.
_IDLE_DISCOUNT = 0.01
_FRAGILE_WORTH = 4


def magnitude(_layer: str, weight: Tensor) -> Tensor:
    return weight.abs()


def snip(_layer: str, weight: Tensor) -> Tensor:
    """Uses the gradient of the step just taken, which DDP has already averaged over ranks."""
    return torch.zeros_like(weight) if weight.grad is None else (weight * weight.grad).abs()


class IdleFirst:
    """|w|, discounted if its gradient has been exactly zero at every step since the last call."""

    def __init__(self, weights: Mapping[str, Tensor], enabled: bool = True) -> None:
        self.weights, self.enabled = weights, enabled
        self.idle = {name: torch.ones_like(w, dtype=torch.bool) for name, w in weights.items()}

    def observe(self, layer: str, gradient: Tensor) -> None:
        if self.enabled:
            self.idle[layer].logical_and_(gradient.logical_not())

    def __call__(self, layer: str, weight: Tensor) -> Tensor:
        scores = weight.abs()
        if self.enabled and self.weights[layer].requires_grad:
            scores.mul_(torch.where(self.idle[layer], _IDLE_DISCOUNT, 1.0))
            self.idle[layer].fill_(True)
        return scores


def _without_projection(attention: nn.MultiheadAttention) -> nn.Module:
    twin = copy.deepcopy(attention).eval()
    nn.init.eye_(twin.out_proj.weight)
    if twin.out_proj.bias is not None:
        nn.init.zeros_(twin.out_proj.bias)
    return twin


class Wanda:
    """|w| times the root mean square of the input that w multiplies, gathered once."""

    def __init__(self, model: nn.Module, batches: Iterable[Tensor]) -> None:
        layers = weighted_layers(model)
        squares: dict[str, list[Tensor]] = {}

        def gather(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            squares.setdefault(name, []).append(_mean_square(layer, inputs[0].float()))

        def gather_attended(name: str, twin: nn.Module, _: object, args: Any, kwargs: Any) -> None:
            gather(f"{name}.out_proj", layers[f"{name}.out_proj"], twin(*args, **kwargs))

        # nn.MultiheadAttention never calls its `out_proj`, so no hook sees what that reads.
        hooks = [
            layer.register_forward_pre_hook(
                partial(gather_attended, name, _without_projection(layer)), with_kwargs=True
            )
            for name, layer in layers.items()
            if isinstance(layer, nn.MultiheadAttention)
        ]
        hooks += [
            layer.register_forward_pre_hook(partial(gather, n)) for n, layer in layers.items()
        ]
        try:
            with evaluating(model), torch.no_grad():
                for batch in batches:
                    model(batch)
        finally:
            for hook in hooks:
                hook.remove()
        self.rms = {}
        for name, each in squares.items():
            mean = torch.stack(each).mean(0).contiguous()
            if distributed.is_available() and distributed.is_initialized():
                distributed.all_reduce(mean)
                mean /= distributed.get_world_size()
            self.rms[name] = mean.sqrt()

    def __call__(self, layer: str, weight: Tensor) -> Tensor:
        if layer not in self.rms:
            return torch.zeros_like(weight)
        rms = self.rms[layer]
        by_group = weight.abs().unflatten(0, (len(rms), -1))
        return (by_group * rms[:, None]).flatten(0, 1)


def _mean_square(layer: nn.Module, inputs: Tensor) -> Tensor:
    """One figure for each group and each weight of a filter."""
    if not isinstance(layer, nn.Conv2d):
        return inputs.square().flatten(0, -2).mean(0, keepdim=True)
    squares = functional.pad(
        inputs.square().mean(0, keepdim=True),
        layer._reversed_padding_repeated_twice,
        "constant" if layer.padding_mode == "zeros" else layer.padding_mode,
    )
    patches = functional.unfold(squares, layer.kernel_size, layer.dilation, 0, layer.stride)
    return patches.mean(2).view(layer.groups, *layer.weight.shape[1:])


def is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1


@torch.no_grad()
def layer_scales(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, float]:
    """What to divide each layer's magnitudes by, so that small layers lose their weights last.

    The first layer and depthwise ones count for more: a channel there hangs on a few weights.
    """
    first = next(iter(weighted_layers(model)))
    return {
        name: (float(weight.norm()) or 1.0)
        / (_FRAGILE_WORTH if name == first or is_depthwise(model.get_submodule(name)) else 1)
        for name, weight in weights.items()
    }
