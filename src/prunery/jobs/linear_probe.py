"""Fitting a new classifier to a pretrained transformer's features, before any of it trains.

The gradients of a random classifier bend the features out of shape (Kumar et al., 2022).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.data.augment import Normalise
from prunery.data.dataset import Data
from prunery.models.surgery import evaluating, logits_and_features, weighted_layers

_IMAGES, _IMAGES_A_CLASS, _IMAGES_AT_ONCE = 512, 4, 16
_PENALTY = 0.01


def fit_classifier(model: nn.Module, data: Data) -> None:
    head = [*weighted_layers(model).values()][-1]
    if not isinstance(head, nn.Linear) or head.bias is None:
        return
    sample = data.train.divide(max(_IMAGES, _IMAGES_A_CLASS * len(data.classes)))[0]
    normalise, device = Normalise(data.preprocess), head.weight.device
    batches = sample.batches(torch.arange(len(sample)).split(_IMAGES_AT_ONCE))
    with evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        rows = [logits_and_features(model, normalise(x).to(device))[1] for x, _ in batches]
    features = torch.cat(rows)
    if features.shape != (len(sample), head.in_features):
        return
    centre = features.mean(0)
    spread = (features - centre).std().clamp(min=1e-6)
    weight = _logistic((features - centre) / spread, sample.labels.to(device), head.out_features)
    with torch.no_grad():
        head.weight.copy_(weight / spread)
        head.bias.copy_(-head.weight @ centre)


def _logistic(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS([weight], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        misfit = functional.cross_entropy(features @ weight.T, labels)
        total = misfit + _PENALTY * weight.square().sum()
        total.backward()
        return total

    solver.step(loss)
    return weight.detach()
