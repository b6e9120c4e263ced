"""Fitting the classifier to a frozen net's features.

The gradients of a random classifier bend the features out of shape (Kumar et al., 2022).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.importers.models.surgery import evaluating, logits_and_features, weighted_layers
from prunery.train.feed import Feed

_IMAGES, _IMAGES_A_CLASS, _MOST_IMAGES = 1024, 24, 16_384
# On the squared weights, against the summed loss, for features of unit length.
_PENALTY, _SMOOTHING = 0.03, 0.1
# At full size it would be sure of every training image, and leave the features nothing to learn.
# That is right only up to so many images, from which they would learn noise.
_LEAST_SIZE, _IMAGES_AT_FULL_SIZE = 0.25, 100


def fit_classifier(model: nn.Module, feed: Feed) -> None:
    """In place. A model whose last layer does not give the classes stays as it is."""
    classes = len(feed.data.classes)
    sample = feed.data.train.divide(min(_MOST_IMAGES, max(_IMAGES, _IMAGES_A_CLASS * classes)))[0]
    head = _last_layer(model, feed.example())
    weight, bias = getattr(head, "weight", None), getattr(head, "bias", None)
    if not isinstance(weight, nn.Parameter) or weight.shape[2:].numel() > 1:
        return
    if len(weight) != classes and (len(weight), classes) != (1, 2):
        return
    batches = sample.batches(torch.arange(len(sample)).split(feed.rank_batch))
    with evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        with feed.hardware.autocast():
            images = (feed.normalise(each.to(weight.device)) for each, _ in batches)
            features = torch.cat([logits_and_features(model, each)[1] for each in images]).float()
        if features.shape != (len(sample), weight.shape[1]):
            return
        centre = features.mean(0) * (bias is not None)
        length = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
        # The last feature is constant, and carries how common each class is.
        features = functional.pad((features - centre) / length, (0, 1), value=bias is not None)
        fitted = _logistic(features, sample.labels.to(weight.device), classes, feed.balanced)
        # A single score speaks for the second of two classes.
        fitted = fitted if len(weight) > 1 else fitted.diff(dim=0)
        fitted *= min(1, max(_LEAST_SIZE, (_IMAGES_AT_FULL_SIZE / len(feed.data.train)) ** 0.5))
        rows = fitted[:, :-1] / length
        weight.copy_(rows.view(weight.shape))
        if bias is not None:
            bias.copy_(fitted[:, -1] - rows @ centre)


@torch.no_grad()
def _last_layer(model: nn.Module, example: Tensor) -> nn.Module:
    """The last to run, which need not be the last that the model declares."""
    ran: list[nn.Module] = []
    layers = weighted_layers(model).values()
    hooks = [each.register_forward_pre_hook(lambda layer, _: ran.append(layer)) for each in layers]
    with evaluating(model):
        model(example)
    for hook in hooks:
        hook.remove()
    return ran[-1] if ran else model


def _logistic(features: Tensor, labels: Tensor, classes: int, balanced: bool) -> Tensor:
    shares = 1 / labels.bincount()[labels] if balanced else torch.ones_like(features[:, 0])
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS([weight], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        misfits = functional.cross_entropy(
            features @ weight.T, labels, label_smoothing=_SMOOTHING, reduction="none"
        )
        total = misfits @ shares / shares.sum() + _PENALTY / len(labels) * weight.square().sum()
        total.backward()
        return total

    solver.step(loss)
    return weight.detach()
