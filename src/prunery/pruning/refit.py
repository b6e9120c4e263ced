"""Cutting by the harm that is left once each layer has been re-fitted by least squares.

After Optimal Brain Surgeon (Hassibi and Stork) and SparseGPT (Frantar and Alistarh): a weight's
harm is the variance that its layer's output loses, times how much the answers feel that output.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunery.importers.models.surgery import evaluating
from prunery.pruning.budget import Budget, Layers
from prunery.pruning.layer_views import as_matrices, draw_places, inputs_at, outputs_at
from prunery.pruning.sensitivity import first, following_norms, hooked, sensitivities, unfit_layers
from prunery_runtime.errors import PruneryError, UnsupportedModelError, name_some

# All the images pass through the model together, so their pixels set the memory.
_MOST_IMAGES, _LEAST_IMAGES, _MOST_PIXELS = 256, 16, 256 * 128 * 128
_MOST_PLACES, _PLACES_FOR_A_COLUMN = 4096, 40
# Shares of each column's variance. Few places for each column call for more.
_DAMPING, _DAMPING_WHEN_FEW = 0.01, 0.1
_KEPT_IN_A_ROUND, _SOLVER_STEPS = 0.85, 8

# From each weight's harm, and the masks so far, to the scores that a budget ranks.
Ranking = Callable[[Layers, Layers], Layers]


class NotFiniteError(PruneryError):
    """The model is left as it was."""


def by_harm(harms: Layers, _: Layers) -> Layers:
    return harms


def images_wanted(shape: Sequence[int]) -> int:
    return min(_MOST_IMAGES, max(_LEAST_IMAGES, _MOST_PIXELS // (shape[-2] * shape[-1])))


@torch.no_grad()
def cut_and_refit(
    model: nn.Module,
    weights: Layers,
    images: Tensor,
    budget: Budget,
    removed: float,
    ranking: Ranking = by_harm,
) -> dict[str, Tensor]:
    """In place, with no labels and no training. Gives the masks. Zeros stay zeros.

    It reads the first `images_wanted` images, and neither uses nor moves torch's random state.
    """
    budget.check(weights, removed)
    if unfit := unfit_layers(model, weights, images):
        raise UnsupportedModelError(
            f"{name_some(unfit)} cannot be re-fitted. That takes plain convolutions and linear "
            "layers, not too wide, which have weights of their own and run once."
        )
    images, generator = images[: images_wanted(images.shape)], torch.Generator().manual_seed(0)
    modules = {name: model.get_submodule(name) for name in weights}
    with evaluating(model):
        felt = sensitivities(model, modules, images, generator)
        norms = following_norms(model, modules, images)
        layers = {n: _Layer(each, felt[n], norms.get(n), generator) for n, each in modules.items()}
        with hooked((first(each.module), each.note) for each in layers.values()):
            model(images.clone())
        if broken := [name for name, each in layers.items() if not each.harm().isfinite().all()]:
            raise NotFiniteError(
                f"{name_some(broken)} cannot be re-fitted: the model computes NaN or infinity. "
                "Check its weights, the images, and --mean and --std."
            )
        _cut(layers, budget, removed, ranking)
        # Each layer is solved as the images reach it, and so mends the errors before it too.
        with hooked((e.module.register_forward_pre_hook, e.refit) for e in layers.values()):
            model(images.clone())
    return {name: layer.mask for name, layer in layers.items()}


class _Layer:
    """Its outputs before the cut at some places, and the covariance of its inputs there."""

    def __init__(self, module: Any, felt: Tensor, norm: Any, generator: torch.Generator) -> None:
        self.module, self.norm, self.generator = module, norm, generator
        self.weight: Tensor = module.weight
        self.mask = self.weight != 0
        self.before = self.fitted = as_matrices(module, self.weight).clone()
        self.felt = felt.view(len(self.before), -1, 1)

    def note(self, _: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        most = min(_MOST_PLACES, _PLACES_FOR_A_COLUMN * self.before.shape[2])
        self.places = draw_places(self.module, outputs, most, self.generator)
        self.outputs = outputs_at(self.module, outputs, self.places)
        seen = self._centred(inputs_at(self.module, inputs[0], self.places))
        self.variance = seen.square().mean(1, keepdim=True)
        self.covariance = self._covariance(seen)
        # NaN passes through these two, and shows in the harm.
        factor = torch.linalg.cholesky_ex(self.covariance).L
        identity = torch.eye(factor.shape[2], device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        self.unexplained = 1 / inverse.square().sum(1, keepdim=True)

    def harm(self) -> Tensor:
        """In a full filter, other columns make up for all they explain; in a bare one, for none."""
        fullness = as_matrices(self.module, self.mask).float().mean(2, keepdim=True)
        variance = _diagonal(self.covariance)
        lost = variance * (self.unexplained / variance) ** fullness
        return (self.felt * self.fitted.square() * lost).reshape(self.weight.shape)

    def keep(self, mask: Tensor) -> None:
        self.mask = mask
        self.fitted = self._solve(self.covariance, self.before @ self.covariance, _SOLVER_STEPS)

    def refit(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen = inputs_at(self.module, inputs[0], self.places)
        centred = self._centred(seen)
        covariance = self._covariance(centred)
        misfit = self._centred(self.outputs) - centred @ self.before.mT
        # The damping thus pulls towards the weights as they were, and not towards zero.
        wanted = self.before @ covariance + misfit.mT @ centred / seen.shape[1]
        fitted = self._solve(covariance, wanted, 3 * _SOLVER_STEPS)
        self.weight.copy_(fitted.reshape(self.weight.shape))
        shortfall = (self.outputs.mean(1) - (fitted @ seen.mean(1)[..., None])[..., 0]).flatten()
        if (bias := self.module.bias) is not None:
            bias.copy_(shortfall)
        elif self.norm is not None:
            self.norm.running_mean -= shortfall

    def _centred(self, values: Tensor) -> Tensor:
        """Where nothing can shift the outputs, the weights have to fit their mean too."""
        shifts = self.module.bias is not None or self.norm is not None
        return values - values.mean(1, keepdim=True) if shifts else values

    def _covariance(self, centred: Tensor) -> Tensor:
        _, places, columns = centred.shape
        covariance = centred.mT @ centred / places
        # An input that the cut has all but silenced must not be blown up again.
        variance = torch.maximum(_diagonal(covariance), self.variance)
        damping = _DAMPING + _DAMPING_WHEN_FEW * columns / places
        _diagonal(covariance).add_(damping * variance + 1e-6 * variance.mean() + 1e-20)
        return covariance

    def _solve(self, covariance: Tensor, wanted: Tensor, steps: int) -> Tensor:
        """Conjugate gradients for `weights @ covariance = wanted`, over each filter's columns."""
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


def _cut(layers: dict[str, _Layer], budget: Budget, removed: float, ranking: Ranking) -> None:
    """In rounds, since of two weights that make up for each other only one may go."""
    kept = 1 - budget.removed({name: layer.mask for name, layer in layers.items()})
    rounds = max(1, math.ceil(math.log((1 - removed) / max(kept, 1e-12), _KEPT_IN_A_ROUND)))
    for left in reversed(range(rounds)):
        masks = {name: layer.mask for name, layer in layers.items()}
        scores = ranking({name: layer.harm() for name, layer in layers.items()}, masks)
        # A root, since a budget tells scores apart over a limited range.
        scores = {name: each.sqrt().sqrt().where(masks[name], -1) for name, each in scores.items()}
        goal = 1 - (1 - removed) * (kept / (1 - removed)) ** (left / rounds) if left else removed
        for layer, mask in zip(layers.values(), budget.masks(scores, goal), strict=True):
            layer.keep(mask & layer.mask)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)[:, None]
