"""The two papers' own figures, for the tables that put ours beside them."""

from prunery.papers.studies.cells import Cell

# Vu, Wen and Nehoran, "How Not to Give a FLOP": CIFAR-10, 200 epochs, rate 0.9, one run each.
_SOFT_FILTER_DEPTHS = (20, 32, 44, 56, 110)
_SOFT_FILTER = {
    "baseline": (91.63, 92.11, 92.54, 92.49, 92.58),
    "mixup": (92.67, 93.39, 94.16, 94.15, 94.71),
    "cutout": (91.81, 93.48, 93.60, 93.86, 93.95),
    "soft_filter": (91.47, 91.40, 92.23, 91.42, 91.88),
    "mixup+soft_filter": (91.94, 93.06, 93.12, 93.80, 93.04),
    "cutout+soft_filter": (92.87, 93.28, 94.12, 94.52, 94.57),
}
_ACCURACY: dict[tuple[str, float | None, str], float] = {
    (f"resnet{depth}", None, method): accuracy
    for method, row in _SOFT_FILTER.items()
    for depth, accuracy in zip(_SOFT_FILTER_DEPTHS, row, strict=True)
}
# BaCP's authors' repository: CIFAR-10, magnitude.
_ACCURACY |= {
    ("resnet34", 0.95, "iterative"): 91.44,
    ("resnet34", 0.999, "iterative"): 76.32,
    ("resnet34", 0.999, "bacp"): 81.65,
    ("resnet50", 0.999, "bacp"): 79.94,
    ("mobilenet_v2", 0.99, "iterative"): 85.61,
    ("mobilenet_v2", 0.99, "bacp"): 80.81,
}
# Median margin, win rate, and the margin's parts from augmentation and from the objective.
REGIMES = {
    ("bacp", "damaged"): (4.76, 91.0, 6.62, 0.77),
    ("bacp", "intact"): (0.01, 50.0, -2.08, 1.15),
}


def published_accuracy(cell: Cell) -> float | None:
    arch, dataset, criterion, sparsity, _ = cell.condition
    if dataset.removesuffix(".npz") != "cifar10" or criterion not in ("", "magnitude"):
        return None
    return _ACCURACY.get((arch.removeprefix("torchvision:"), sparsity, cell.method))
