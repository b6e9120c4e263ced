"""The module that an ONNX file becomes.

Each value has the shape that the file gives it for one image, behind an added axis for the batch.
So a file with its batch size built in, or folded into other axes, takes any number of images.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prunery_runtime.errors import PruneryError
from prunery_runtime.images.preprocess import ImageShape, Preprocess

# How a layer sees a value: whole, as torch's batch of images, or without its axes of length one.
View = Literal["whole", "images", "rows"]


@dataclass(frozen=True)
class Step:
    layer: str
    view: View
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Stored:
    """An argument of an `Operation` that is a tensor from the file."""

    value: Tensor
    trains: bool = False


class Operation(nn.Module):
    """A function of the step's inputs and then `arguments`, unless `...` marks the inputs."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        super().__init__()
        self.function, self.arguments, self.shapes = function, list(arguments), {}
        for place, each in enumerate(arguments):
            if not isinstance(each, Stored):
                continue
            # Flat, since a module with a tensor of five axes cannot be made channels-last.
            flat, name = each.value.flatten(), f"operand{place}"
            self.arguments[place], self.shapes[place] = name, each.value.shape
            if each.trains:
                self.register_parameter(name, nn.Parameter(flat))
            else:
                self.register_buffer(name, flat)

    def forward(self, *inputs: Tensor) -> Any:
        arguments, left = list(self.arguments), list(inputs)
        for place, each in enumerate(self.arguments):
            if each is ...:
                arguments[place] = left.pop(0)
            elif place in self.shapes:
                arguments[place] = getattr(self, each).view(self.shapes[place])
        return self.function(*left, *arguments)

    def extra_repr(self) -> str:
        return self.function.__name__.strip("_")


def apply(layer: nn.Module, view: View, *inputs: Tensor) -> tuple[Tensor, ...]:
    if view == "whole":
        result = layer(*inputs)
        return result if isinstance(result, tuple) else (result,)
    (x,) = inputs
    if view == "images":
        return (layer(x.flatten(0, 1)).unflatten(0, x.shape[:2]),)
    rows = x.reshape(len(x), *(side for side in x.shape[1:-1] if side > 1), x.shape[-1])
    return (layer(rows).reshape(*x.shape[:-1], -1),)


@dataclass(frozen=True)
class Interface:
    """`classes` and `preprocess` are None unless the file records them."""

    path: str
    shape: ImageShape
    layout: str
    input: str
    outputs: tuple[str, ...]
    classes: tuple[str, ...] | None
    preprocess: Preprocess | None
    # What the file says of itself. The module turns the colours round only when it is told to.
    blue_first: bool


class OnnxModel(nn.Module):
    """Takes NCHW, and returns the file's output, or its several outputs by name."""

    _blue_first: Tensor

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.interface, self._reverses = interface, False
        self.steps: list[Step] = []
        # In the state dict, because weights only work on the colours that they were trained on.
        self.register_buffer("_blue_first", torch.tensor(0))
        self.register_load_state_dict_post_hook(_follow_loaded_colours)

    def feed_blue_first(self, blue_first: bool) -> None:
        """Have the module turn the RGB that it is given into the BGR that the file takes."""
        self._reverses = blue_first
        self._blue_first.fill_(blue_first)

    def values(self, images: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
        interface = self.interface
        if images.shape[1:] != interface.shape:
            raise PruneryError(
                f"{interface.path} was imported for batches of {list(interface.shape)}, channels "
                f"first, and these images are {list(images.shape[1:])}."
            )
        images = images.flip(1) if self._reverses else images
        images = images.permute(0, 2, 3, 1) if interface.layout == "NHWC" else images
        values = {interface.input: images if interface.layout == "NHW" else images[:, None]}
        last_reader = {name: step for step in self.steps for name in step.inputs}
        for step in self.steps:
            layer, inputs = self.get_submodule(step.layer), [values[n] for n in step.inputs]
            values.update(zip(step.outputs, apply(layer, step.view, *inputs), strict=False))
            for name in step.inputs:
                if last_reader[name] is step and name not in names:
                    values.pop(name, None)
        return {name: values[name] for name in names}

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        values = self.values(images, self.interface.outputs)
        outputs = {name: x.squeeze(1) if x.ndim > 2 else x for name, x in values.items()}
        return outputs if len(outputs) > 1 else outputs[self.interface.outputs[0]]


def _follow_loaded_colours(model: OnnxModel, _keys: object) -> None:
    model.feed_blue_first(bool(model._blue_first))
