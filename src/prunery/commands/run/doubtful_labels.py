"""Training images that look more like another class than like their own.

A trained model cannot tell, since it has learnt the wrong labels by heart. So each image is judged
by a linear head that was fitted to all the others.
"""

import torch
from torch import Tensor
from torch.nn import functional

# On the squared weights, for features of unit length.
_PENALTY = 1.0
# A smaller class has too few other images to vouch for one.
_FEWEST_IN_A_CLASS = 5
# Of the way from guessing to being always right. A poorer head would doubt labels at random.
_LEAST_SKILL = 0.4
# Features that were trained on a wrong label leave it only a slight lead, so the worst count too.
_WORST_SHARE = 0.01


def doubtful_labels(features: Tensor, labels: Tensor) -> list[tuple[int, int]] | None:
    """Each suspect's position and likelier class, the most doubtful first. None if the features
    do not tell the classes apart."""
    judged = (labels.bincount()[labels] >= _FEWEST_IN_A_CLASS).nonzero()[:, 0]
    classes, own, sizes = labels[judged].unique(return_inverse=True, return_counts=True)
    if len(classes) < 2:
        return None
    scores = left_out_scores(features[judged], own)
    best, other = scores.scatter(1, own[:, None], -torch.inf).max(1)
    leads = best - scores.gather(1, own[:, None])[:, 0]
    right, guess = leads < 0, 1 / len(classes)
    if (right / sizes[own]).sum() * guess < guess + _LEAST_SKILL * (1 - guess):
        return None
    # As sure of another class as it usually is of the right one.
    bar = torch.minimum(-leads[right].median(), leads.quantile(1 - _WORST_SHARE)).clamp(min=0)
    order = leads.argsort(descending=True, stable=True)[: int((leads > bar).sum())]
    return list(zip(judged[order].tolist(), classes[other[order]].tolist(), strict=True))


def left_out_scores(features: Tensor, labels: Tensor) -> Tensor:
    """Each image's scores from a ridge regression on the others, in which every class counts
    alike. One solution gives them all, by the formula for leave-one-out residuals."""
    inputs = functional.pad(functional.normalize(features - features.mean(0)), (0, 1), value=1.0)
    targets = functional.one_hot(labels).to(inputs.dtype)
    weighted = inputs * (len(labels) / targets.shape[1] / targets.sum(0)[labels, None])
    solved = torch.linalg.solve(
        inputs.T @ weighted + _PENALTY * torch.eye(inputs.shape[1]), weighted.T
    )
    leverage = (inputs * solved.T).sum(1, keepdim=True)
    return (inputs @ (solved @ targets) - leverage * targets) / (1 - leverage)
