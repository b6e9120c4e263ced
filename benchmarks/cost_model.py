"""The formula for the engine's time, against measured times of models pruned in one shot.

python benchmarks/cost_model.py [CASE...]

Prints the error of today's rates, the rates that fit best, and their error on a model left out.
"""

import sys

import numpy as np
import torch
from scipy.optimize import nnls

from prunery.compress.measure import measure
from prunery.compress.quantization.calibrate import calibrate
from prunery.compress.quantization.int16 import to_int16
from prunery.compress.timing import processor_name
from prunery.importers.capture.capture import capture
from prunery.importers.models.build import build_model
from prunery.pruning.costs import RATES, Rates, time_costs
from prunery.pruning.scope import prunable_weights
from prunery_runtime.engine.lowering.geometry import INT16
from prunery_runtime.engine.target import host_targets
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.graph.shrink import shrink

CASES = {
    "resnet20": ("resnet20", 32),
    "resnet56": ("resnet56", 32),
    "resnet18-64": ("torchvision:resnet18", 64),
    "resnet18-128": ("torchvision:resnet18", 128),
    "resnet50": ("torchvision:resnet50", 160),
    "mobilenet_v2": ("torchvision:mobilenet_v2", 128),
    "regnet": ("torchvision:regnet_y_400mf", 96),
}
# The share of the weights kept, and how strongly the layers with dear weights are thinned.
CUTS = [(0.2, 0.0), (0.1, 0.5), (0.05, 0.0), (0.04, 1.0), (0.02, 0.0), (0.015, 0.5)]


@torch.no_grad()
def rows_for(arch: str, side: int) -> list[tuple[list[float], float]]:
    """For each cut, the formula with each rate alone at 1, and the measured milliseconds."""
    torch.manual_seed(0)
    model, images = build_model(arch, 10, (3, side, side)).eval(), torch.randn(2, 3, side, side)
    weights = prunable_weights(model)
    dense = {name: weight.clone() for name, weight in weights.items()}
    where = (
        fold(capture(model, images)),
        weights,
        INT16,
        next(iter(host_targets().values())).vector_bytes,
    )
    terms = [time_costs(*where, Rates(*unit)) for unit in np.eye(len(RATES))]
    prices = {name: price.weight for name, price in time_costs(*where).prices.items()}
    rows = []
    for kept, tilt in CUTS:
        for name, weight in weights.items():
            share = kept * (np.median([*prices.values()]) / prices[name]) ** tilt
            # No layer is cut through, which would leave the others nothing to do.
            share = max(share, min(0.5, 2 * len(weight) / weight.numel()))
            weight.copy_(dense[name] * (torch.rand(weight.shape) < share))
        file = ModelFile(shrink(fold(capture(model, images))))
        ms = measure(to_int16(file, calibrate(file.graph, [images])), seconds=0.15).latency_ms
        masks = {name: weight != 0 for name, weight in weights.items()}
        rows.append(([t.fixed + t.of_weights(masks) for t in terms], ms))
    return rows


def fitted(rows: np.ndarray) -> np.ndarray:
    return nnls(rows, np.ones(len(rows)))[0]


def spread(ratios: np.ndarray) -> str:
    errors = np.abs(ratios - 1)
    return f"median error {np.median(errors):.0%}, worst {errors.max():.0%}"


if __name__ == "__main__":
    print(processor_name())
    # Each row is divided by its measured time, so that a perfect formula gives 1.
    shares = {}
    for case in sys.argv[1:] or CASES:
        shares[case] = np.array([np.divide(terms, ms) for terms, ms in rows_for(*CASES[case])])
        print(f"{case}: formula over measured", (shares[case] @ RATES).round(2), flush=True)
    every = np.concatenate([*shares.values()])
    print(f"Today's rates, {len(every)} models: {spread(every @ RATES)}")
    within = [each @ RATES / np.median(each @ RATES) for each in shares.values()]
    print(f"Scaled to each architecture: {spread(np.concatenate(within))}")
    print(f"Best fit: {Rates(*fitted(every).round(3).tolist())}, {spread(every @ fitted(every))}")
    if len(shares) > 1:
        others = {c: np.concatenate([shares[o] for o in shares if o != c]) for c in shares}
        unseen = np.concatenate([shares[c] @ fitted(others[c]) for c in shares])
        print(f"Fitted without the architecture: {spread(unseen)}")
