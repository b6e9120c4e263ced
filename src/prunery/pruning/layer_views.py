"""A convolution or a linear layer as matrices, one for each group, and samples of its work."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def as_matrices(layer: nn.Module, weight: Tensor) -> Tensor:
    """By group, filter and column."""
    return weight.flatten(1).unflatten(0, (getattr(layer, "groups", 1), -1))


def draw_places(
    layer: nn.Module, outputs: Tensor, most: int, generator: torch.Generator
) -> tuple[Tensor, ...]:
    """Pixels or tokens, each with its image."""
    shape = channels_last(layer, outputs).shape[:-1]
    drawn = torch.randperm(shape.numel(), generator=generator)[:most]
    return torch.unravel_index(drawn.to(outputs.device), shape)


def outputs_at(layer: nn.Module, outputs: Tensor, places: tuple[Tensor, ...]) -> Tensor:
    """By group, place and filter."""
    return _by_group(layer, channels_last(layer, outputs)[places])


def inputs_at(layer: nn.Module, inputs: Tensor, places: tuple[Tensor, ...]) -> Tensor:
    """What the weights multiply, by group, place and column."""
    if isinstance(layer, nn.Conv2d):
        if any(padding := layer._reversed_padding_repeated_twice):
            mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
            inputs = functional.pad(inputs, padding, mode)
        for axis, window in enumerate(
            zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), 2
        ):
            side, stride, gap = window
            inputs = inputs.unfold(axis, (side - 1) * gap + 1, stride)[..., ::gap]
        inputs = inputs.permute(0, 2, 3, 1, 4, 5)
    return _by_group(layer, torch.atleast_2d(inputs)[places].flatten(1))


def channels_last(layer: nn.Module, values: Tensor) -> Tensor:
    return values.movedim(1, -1) if isinstance(layer, nn.Conv2d) else torch.atleast_2d(values)


def _by_group(layer: nn.Module, rows: Tensor) -> Tensor:
    return rows.float().unflatten(1, (getattr(layer, "groups", 1), -1)).transpose(0, 1).contiguous()
