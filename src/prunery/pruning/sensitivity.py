"""Which models a re-fit can take, and how much their answers feel each layer's outputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.models.surgery import evaluating
from prunery.pruning.budget import Layers
from prunery.pruning.layer_views import channels_last

# A layer's covariance takes the square of this in memory, and the cube in time.
MOST_COLUMNS = 4608
# Softer answers than a trained model's own let every image say what matters.
_TEMPERATURE = 2.0
_IMAGES_AT_ONCE = 8


@contextmanager
def hooked(hooks: Iterable[tuple[Callable[..., Any], Callable[..., Any]]]) -> Iterator[None]:
    """Each pair is a module's method that registers a hook, and the hook."""
    with ExitStack() as stack:
        for register, hook in hooks:
            stack.enter_context(register(hook))
        yield


def first(layer: nn.Module) -> Callable[..., Any]:
    """Registers a hook that sees the layer's outputs before the model's own hooks do."""
    return partial(layer.register_forward_hook, prepend=True)


def unfit_layers(model: nn.Module, weights: Layers, example: Tensor) -> list[str]:
    """Those that are not one plain product of their own weights, run once, on the way to the
    answers. The `example` gives only the images' shape and device."""
    owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    layers = {name: model.get_submodule(name) for name in weights}
    unfit = {
        name
        for name, layer in layers.items()
        if not isinstance(layer, nn.Conv2d | nn.Linear)
        or getattr(layer, "parametrizations", None)
        or layer._forward_pre_hooks
        or weights[name][0].numel() > MOST_COLUMNS
        or any(owners[id(each)] > 1 for each in layer.parameters())
    }
    if unfit:
        return sorted(unfit)

    def check(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        if not _is_plain_product(layer, inputs, outputs):
            unfit.add(name)

    generator = torch.Generator()
    images = torch.randn(2, *example.shape[1:], generator=generator).to(example.device)
    with evaluating(model):
        with torch.no_grad(), hooked((first(e), partial(check, n)) for n, e in layers.items()):
            model(images.clone())
        if unfit:
            return sorted(unfit)
        runs = _gradients(model, layers, images, generator)
    return [name for name in layers if len(runs[name]) != 1]


def _is_plain_product(layer: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> bool:
    """A subclass may pad the inputs, standardise the weights or scale the outputs."""
    kind = nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Linear
    try:
        torch.testing.assert_close(outputs, kind.forward(layer, *inputs), equal_nan=True)
    except (AssertionError, RuntimeError, TypeError):
        return False
    return kind is nn.Linear or outputs.ndim == 4


def sensitivities(
    model: nn.Module, layers: dict[str, nn.Module], images: Tensor, generator: torch.Generator
) -> dict[str, Tensor]:
    """For each filter, the Fisher information of its outputs, summed over places and images."""
    totals: dict[str, Any] = dict.fromkeys(layers, 0)
    for batch in images.split(_IMAGES_AT_ONCE):
        for name, (squares,) in _gradients(model, layers, batch, generator).items():
            totals[name] += squares
    return totals


@torch.enable_grad()
def _gradients(
    model: nn.Module, layers: dict[str, nn.Module], images: Tensor, generator: torch.Generator
) -> dict[str, list[Tensor]]:
    """Squared and by filter. A layer has exactly one if it ran once, and the answers felt it."""
    found: dict[str, list[Tensor]] = {name: [] for name in layers}
    # Every output depends on this, even in a frozen model or where no image reaches the layer.
    zero = images.new_zeros((), requires_grad=True)
    calls: Counter[str] = Counter()

    def note(name: str, gradient: Tensor) -> None:
        squares = channels_last(layers[name], gradient).square()
        found[name].append(squares.reshape(-1, squares.shape[-1]).sum(0))

    def watch(name: str, _: nn.Module, __: object, outputs: Tensor) -> Tensor:
        calls[name] += 1
        outputs = outputs + zero
        if outputs.requires_grad:
            outputs.register_hook(partial(note, name))
        return outputs

    with hooked((first(layer), partial(watch, name)) for name, layer in layers.items()):
        logits = model(images.clone()).flatten(1)
    if logits.shape[1] == 1:
        logits = functional.pad(logits, (1, 0))
    chances = (logits.detach() / _TEMPERATURE).softmax(1)
    # This has the covariance of the loss's gradient over labels drawn by those chances.
    signs = 2 * torch.randint(2, logits.shape, generator=generator) - 1
    noise = signs.to(logits.device) * chances.sqrt()
    if logits.requires_grad:
        push = noise - chances * noise.sum(1, keepdim=True)
        torch.autograd.grad(logits, zero, push, allow_unused=True)
    return {name: each * calls[name] for name, each in found.items()}


def following_norms(
    model: nn.Module, layers: dict[str, nn.Module], images: Tensor
) -> dict[str, nn.Module]:
    """By layer, the BatchNorm that reads its outputs as they are, filter by filter."""
    written: dict[int, tuple[str, Tensor, int]] = {}
    found: dict[str, nn.Module] = {}

    def wrote(name: str, layer: nn.Module, _: object, outputs: Tensor) -> None:
        if isinstance(layer, nn.Conv2d) or outputs.ndim == 2:
            written[id(outputs)] = name, outputs, outputs._version

    def reads(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        for name, outputs, version in (written[id(i)] for i in inputs if id(i) in written):
            # An activation in place keeps the tensor, but not its version.
            if outputs._version == version and norm.running_mean is not None:
                found[name] = norm

    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]
    with (
        hooked((first(each), partial(wrote, n)) for n, each in layers.items()),
        hooked((each.register_forward_pre_hook, reads) for each in norms),
    ):
        model(images[:2].clone())
    return found
