"""A copy of a user's model that is fit to train, and whose state dict is still the user's."""

import copy
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_leaves


class _Unwrapped(nn.Module):
    """Stands where DataParallel or torch.compile stood, so that the keys stay the same."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__()
        self.add_module(name, module)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return next(self.children())(*arguments, **keywords)


def _is_wrapper(module: nn.Module) -> bool:
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return parallel or "_orig_mod" in module._modules


def innermost(model: nn.Module) -> nn.Module:
    return innermost(next(model.children())) if _is_wrapper(model) else model


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy, also of lazy buffers and of computed tensors, such as weight norm keeps."""
    kept = tree_leaves([vars(module) for module in model.modules()])
    computed = [each for each in kept if isinstance(each, Tensor) and not each.is_leaf]
    copies: dict[int, Any] = {id(each): each.detach().clone() for each in computed}
    lazy = (each for each in model.buffers() if nn.parameter.is_lazy(each))
    copies |= {id(each): nn.UninitializedBuffer() for each in lazy}
    twin = copy.deepcopy(model, copies)
    for module in twin.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            hooks.update({key: _rebound(hook, copies) for key, hook in hooks.items()})
    return twin


def _rebound(hook: Any, copies: dict[int, Any]) -> Any:
    """deepcopy leaves a function closed over the original, where it would write its features."""
    if not isinstance(hook, FunctionType) or not hook.__closure__:
        return hook
    cells = tuple(_copied_cell(cell, copies) for cell in hook.__closure__)
    twin = FunctionType(hook.__code__, hook.__globals__, hook.__name__, hook.__defaults__, cells)
    twin.__kwdefaults__ = hook.__kwdefaults__
    return twin


def _copied_cell(cell: CellType, copies: dict[int, Any]) -> CellType:
    try:
        return CellType(copies[id(cell.cell_contents)])
    except (KeyError, ValueError):  # No part of the model, or a variable that has no value.
        return cell


def working_copy(model: nn.Module) -> nn.Module:
    """In float32 on the CPU, with no wrapper that compiles it or spreads it over devices."""
    return _without_wrappers(copy_of(model)).float().cpu()


def _without_wrappers(module: nn.Module) -> nn.Module:
    if _is_wrapper(module):
        module = _Unwrapped(*next(module.named_children()))
    for name, child in module.named_children():
        module._modules[name] = _without_wrappers(child)
    return module


@torch.no_grad()
def refresh_computed_weights(model: nn.Module) -> None:
    """These hooks set `weight` as a layer runs, so until then it shows the weights of before."""
    for layer in model.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                hook(layer, ())


@torch.no_grad()
def free_weight(layer: nn.Module) -> None:
    """Take the layer's weight out of weight norm, or from under a pruning mask."""
    if hasattr(layer, "weight_orig") and hasattr(layer, "weight_mask"):
        mask = layer.get_buffer("weight_mask")
        layer.get_parameter("weight_orig").mul_(mask)
        mask.fill_(1)
    for key, hook in list(layer._forward_pre_hooks.items()):
        if isinstance(hook, WeightNorm) and hook.name == "weight":
            shape = layer.get_parameter("weight_g").shape
            hook.remove(layer)
            del layer._forward_pre_hooks[key]
            _keep_norms_keys(layer, "weight_g", "weight_v", shape)
    steps: Any = getattr(layer, "parametrizations", {})
    if list(steps) == ["weight"] and [*map(type, steps["weight"])] == [
        parametrizations._WeightNorm
    ]:
        weight: Any = layer.weight
        # remove_parametrizations would change the class, which the user's own layer shares.
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        layer.weight = nn.Parameter(weight)
        gain, direction = (f"parametrizations.weight.original{number}" for number in (0, 1))
        _keep_norms_keys(layer, gain, direction, steps["weight"].original0.shape)


def _keep_norms_keys(layer: nn.Module, gain: str, direction: str, shape: torch.Size) -> None:
    layer._load_state_dict_pre_hooks.clear()
    layer.register_state_dict_post_hook(partial(_split, gain, direction, shape))
    layer.register_load_state_dict_pre_hook(partial(_join, gain, direction))


def _split(
    gain: str, direction: str, shape: torch.Size, _: object, state: dict, prefix: str, *__: object
) -> None:
    weight = state.pop(f"{prefix}weight")
    length = weight.square().sum_to_size(shape).sqrt()
    # Weight norm divides by the direction's length, so an empty filter needs some direction.
    state[prefix + gain], state[prefix + direction] = length, weight.where(length > 0, 1)


def _join(gain: str, direction: str, _: object, state: dict, prefix: str, *__: object) -> None:
    """Undoes `_split` to the bit."""
    state[f"{prefix}weight"] = state.pop(prefix + direction) * (state.pop(prefix + gain) > 0)
