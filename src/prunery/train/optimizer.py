"""The optimiser, and each tensor's share of its rate."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from prunery.train.hardware import Hardware
from prunery.train.phase import Optimisation

# Root mean squares. A tensor that starts at zero must still be able to move.
_USUAL_SIZE, _LEAST_SIZE = 0.05, 0.01


def make_optimizer(
    parameters: list[nn.Parameter], how: Optimisation, hardware: Hardware
) -> torch.optim.Optimizer:
    """Each group's "share" is to be multiplied into its rate."""
    by_share: dict[float, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        by_share[rate_share(parameter) if how.by_size else 1.0].append(parameter)
    groups = [
        {
            "params": tensors,
            "share": share,
            "lr": torch.tensor(how.lr, device=hardware.device) if hardware.cuda_graph else how.lr,
        }
        for share, tensors in by_share.items()
    ]
    if how.kind == "adamw":
        graphed = hardware.cuda_graph
        return torch.optim.AdamW(groups, weight_decay=how.decay, fused=True, capturable=graphed)
    return torch.optim.SGD(groups, momentum=how.momentum, weight_decay=how.decay, fused=True)


def rate_share(parameter: Tensor) -> float:
    """AdamW moves every weight by about its rate, and published nets' weights differ twentyfold
    in size: a rate that hardly stirs one net wrecks another."""
    kept = max(1, int(parameter.count_nonzero()))
    size = float(parameter.detach().norm()) / math.sqrt(kept)
    # Scales near 1 and biases are no measure of how far they need to move.
    size = max(_LEAST_SIZE, size if parameter.ndim > 1 else min(size, _USUAL_SIZE))
    # In steps of a root of two, since the optimiser runs once for each group.
    return 2 ** (round(2 * math.log2(size / _USUAL_SIZE)) / 2)
