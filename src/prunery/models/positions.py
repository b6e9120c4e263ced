"""Fitting a transformer's learnt positions to another size of image."""

import math

from torch import nn

from prunery.models.key_names import State
from prunery.terminal import say

_NAMES = ("pos_embed", "pos_embedding")


def with_fitted_positions(state: State, model: nn.Module, size: tuple[int, ...]) -> State:
    """Positions learnt on a square of patches are interpolated; class tokens keep their own."""
    state = dict(state)
    for own_name, own in model.named_parameters():
        for name in (n for n in state if own_name.endswith(_NAMES) and n.endswith(own_name)):
            old = state[name]
            if own.ndim != 3 or old.shape == own.shape or old.shape[::2] != own.shape[::2]:
                continue
            side = math.isqrt(old.shape[1])
            others = old.shape[1] - side * side
            patches = own.shape[1] - others
            rows = max(1, round(math.sqrt(max(patches, 0) * size[0] / size[1])))
            if patches > 0 and patches % rows == 0:
                from timm.layers import resample_abs_pos_embed

                grid = [rows, patches // rows]
                say(f"Interpolating {name} from {side}x{side} patches to {grid[0]}x{grid[1]}.")
                state[name] = resample_abs_pos_embed(old, grid, [side, side], others)
    return state
