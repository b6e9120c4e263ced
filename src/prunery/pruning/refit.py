"""Cutting by the harm that is left once each layer has been re-fitted by least squares.

After Optimal Brain Surgeon (Hassibi and Stork) and SparseGPT (Frantar and Alistarh): a weight's
harm is the variance that its layer's output loses, times how much the answers feel that output.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.models.surgery import evaluating
from prunery.pruning.budget import Budget, Layers
from prunery.pruning.layer_views import as_matrices, draw_places, inputs_at, outputs_at

_MOST_PLACES, _PLACES_FOR_A_COLUMN = 4096, 40
# Shares of each column's variance. Few places for each column call for more.
_DAMPING, _DAMPING_WHEN_FEW = 0.01, 0.1
_KEPT_IN_A_ROUND, _SOLVER_STEPS = 0.85, 8
# Softer answers than a trained model's own let every image say what matters.
_TEMPERATURE = 2.0

# From each weight's harm, and the masks so far, to the scores that a budget ranks.
Ranking = Callable[[Layers, Layers], Layers]


def cut_and_refit(
    model: nn.Module,
    weights: Layers,
    images: Tensor,
    budget: Budget,
    removed: float,
    ranking: Ranking = lambda harms, _: harms,
) -> dict[str, Tensor]:
    """In place, with no labels and no training. Gives the masks.

    `weights` are of plain convolutions and linear layers, each of which runs once.
    """
    layers = {name: _Layer(model.get_submodule(name), each) for name, each in weights.items()}
    with evaluating(model):
        _observe(model, layers, images)
        _cut(layers, budget, removed, ranking)
        # Each layer is solved as the images reach it, and so mends the errors before it too.
        hooks = [each.module.register_forward_pre_hook(each.refit) for each in layers.values()]
        try:
            with torch.no_grad():
                model(images)
        finally:
            for hook in hooks:
                hook.remove()
    return {name: layer.mask for name, layer in layers.items()}


class _Layer:
    """Its outputs before the cut at some places, and the covariance of its inputs there."""

    def __init__(self, module: nn.Module, weight: Tensor) -> None:
        self.module, self.weight, self.mask = module, weight, weight != 0
        self.before = self.fitted = as_matrices(module, weight.detach()).clone()
        self.norm: nn.Module | None = None

    @torch.no_grad()
    def note(self, _: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        most = min(_MOST_PLACES, _PLACES_FOR_A_COLUMN * self.before.shape[2])
        self.places = draw_places(self.module, outputs, most)
        self.outputs = outputs_at(self.module, outputs, self.places)
        self.covariance = _covariance(_centred(inputs_at(self.module, inputs[0], self.places)))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self.covariance))
        self.unexplained = 1 / _diagonal(inverse)
        self.felt = torch.zeros_like(self.outputs[:, 0])
        outputs.register_hook(self._feel)

    def _feel(self, gradient: Tensor) -> None:
        by_filter = gradient.movedim(1, -1) if gradient.ndim == self.weight.ndim == 4 else gradient
        self.felt = by_filter.square().flatten(0, -2).sum(0).view(self.felt.shape)

    def harm(self) -> Tensor:
        """In a full filter, other columns make up for all that they explain; in a bare one, none."""
        fullness = as_matrices(self.module, self.mask).float().mean(2, keepdim=True)
        variance = _diagonal(self.covariance)
        lost = variance * (self.unexplained / variance) ** fullness
        return (self.felt[..., None] * self.fitted.square() * lost).view(self.weight.shape)

    def keep(self, mask: Tensor) -> None:
        self.mask = mask
        self.fitted = self._solve(self.covariance, self.before @ self.covariance, _SOLVER_STEPS)

    def refit(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen = inputs_at(self.module, inputs[0], self.places)
        centred = _centred(seen)
        covariance = _covariance(centred)
        misfit = _centred(self.outputs) - centred @ self.before.mT
        # The damping thus pulls towards the weights as they were, and not towards zero.
        wanted = self.before @ covariance + misfit.mT @ centred / seen.shape[1]
        fitted = self._solve(covariance, wanted, 3 * _SOLVER_STEPS)
        self.weight.copy_(fitted.view(self.weight.shape))
        shortfall = (self.outputs.mean(1) - (fitted @ seen.mean(1)[..., None])[..., 0]).flatten()
        if (bias := self.module.bias) is not None:
            bias.copy_(shortfall)
        elif self.norm is not None:
            self.norm.running_mean -= shortfall

    def _solve(self, covariance: Tensor, wanted: Tensor, steps: int) -> Tensor:
        """Conjugate gradients for `weights @ covariance = wanted`, over each filter's own columns."""
        mask, scale = as_matrices(self.module, self.mask), 1 / _diagonal(covariance)
        weights = self.fitted * mask
        residual = (wanted - weights @ covariance) * mask
        direction = residual * scale
        size = (residual * direction).sum(2, keepdim=True)
        for _ in range(steps):
            change = (direction @ covariance) * mask
            length = size / (direction * change).sum(2, keepdim=True).clamp(min=1e-30)
            weights, residual = weights + length * direction, residual - length * change
            last, size = size, (residual.square() * scale).sum(2, keepdim=True)
            direction = residual * scale + size / last.clamp(min=1e-30) * direction
        return weights


def _observe(model: nn.Module, layers: dict[str, _Layer], images: Tensor) -> None:
    writers: dict[int, tuple[_Layer, Tensor]] = {}

    def wrote(layer: _Layer, _: nn.Module, __: object, outputs: Tensor) -> None:
        writers[id(outputs)] = layer, outputs

    def normalises(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if id(inputs[0]) in writers and norm.running_mean is not None:
            writers[id(inputs[0])][0].norm = norm

    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]
    hooks = [each.register_forward_pre_hook(normalises) for each in norms]
    for layer in layers.values():
        hooks.append(layer.module.register_forward_hook(layer.note))
        hooks.append(layer.module.register_forward_hook(partial(wrote, layer)))
    try:
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            logits = model(images) / _TEMPERATURE
            drawn = torch.multinomial(logits.softmax(1), 1)[:, 0]
            torch.autograd.grad(functional.cross_entropy(logits, drawn), images)
    finally:
        for hook in hooks:
            hook.remove()


def _cut(layers: dict[str, _Layer], budget: Budget, removed: float, ranking: Ranking) -> None:
    """In rounds, since of two weights that make up for each other only one may go."""
    kept = 1 - budget.removed({name: layer.mask for name, layer in layers.items()})
    rounds = max(1, math.ceil(math.log((1 - removed) / kept, _KEPT_IN_A_ROUND)))
    for left in reversed(range(rounds)):
        masks = {name: layer.mask for name, layer in layers.items()}
        scores = ranking({name: layer.harm() for name, layer in layers.items()}, masks)
        # A root, since a budget tells scores apart over a limited range.
        scores = {name: score.sqrt().sqrt() for name, score in scores.items()}
        goal = 1 - (1 - removed) * (kept / (1 - removed)) ** (left / rounds) if left else removed
        for layer, mask in zip(layers.values(), budget.masks(scores, goal), strict=True):
            layer.keep(mask & layer.mask)


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(1, keepdim=True)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)[:, None]


def _covariance(centred: Tensor) -> Tensor:
    _, places, columns = centred.shape
    covariance = centred.mT @ centred / places
    variance = _diagonal(covariance)
    variance.mul_(1 + _DAMPING + _DAMPING_WHEN_FEW * columns / places)
    variance.add_(1e-6 * variance.mean() + 1e-20)
    return covariance
