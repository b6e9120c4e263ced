"""Fitting a transformer's learnt positions to another size of image."""

import math
import re

import torch
from torch import Tensor, nn

from prunery.importers.models.key_names import State
from prunery.terminal import say

_POSITIONS = re.compile(r"pos_embed(ding|\d)?$")


def with_fitted_positions(state: State, model: nn.Module, size: tuple[int, ...]) -> State:
    """Positions learnt on a square of patches are interpolated; class tokens keep their own."""
    state = dict(state)
    for name, own in model.named_parameters():
        if _POSITIONS.search(name) and name in state and state[name].ndim == own.ndim:
            if own.ndim == 3 and state[name].shape[::2] == own.shape[::2]:
                state[name] = _as_tokens(state[name], own.shape[1], size, name)
            elif own.ndim == 4 and state[name].shape[:2] == own.shape[:2]:
                state[name] = _as_map(state[name], own.shape[2], own.shape[3], name)
    return state


def _as_tokens(old: Tensor, tokens: int, size: tuple[int, ...], name: str) -> Tensor:
    side = math.isqrt(old.shape[1])
    others = old.shape[1] - side * side
    patches = tokens - others
    grids = [(rows, patches // rows) for rows in range(1, patches + 1) if patches % rows == 0]
    if not grids:
        return old
    grid = min(grids, key=lambda grid: abs(math.log(grid[0] * size[1] / (grid[1] * size[0]))))
    square = old[:, others:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return torch.cat([old[:, :others], _as_map(square, *grid, name).flatten(2).mT], 1)


def _as_map(old: Tensor, rows: int, columns: int, name: str) -> Tensor:
    """As timm does it."""
    if old.shape[2:] == (rows, columns):
        return old
    say(f"Interpolating {name} from {old.shape[2]}x{old.shape[3]} patches to {rows}x{columns}.")
    return nn.functional.interpolate(old.float(), (rows, columns), mode="bicubic", antialias=True)
