"""How a model's confidence holds up on the test images, which had no part in choosing it."""

import numpy as np

from prunery.compress.confidence.fitting import spreads_of
from prunery.compress.labelled import LabelledImages
from prunery.runs.result import Sureness
from prunery_runtime.graph.confidence import probabilities
from prunery_runtime.graph.model_file import ModelFile

_BINS = 10


def sureness(model: ModelFile, outputs: np.ndarray, images: LabelledImages) -> Sureness:
    """`outputs` are the model's own, for all the test images."""
    confidence, labels = model.confidence_or_default, images.test.labels.numpy()
    with np.errstate(invalid="ignore"):
        before = probabilities(outputs, model.ending)
        after = probabilities(outputs, model.ending, confidence.temperature)
    right = after.argmax(1) == labels
    sure = confidence.is_sure(after, spreads_of(images.test, images.shape))
    figures: Sureness = {
        "temperature": confidence.temperature,
        "threshold": confidence.threshold,
        "least_spread": confidence.least_spread,
        "sure_test_images": int(sure.sum()),
        "sure_test_accuracy": _percent(right[sure]),
        "unsure_test_accuracy": _percent(right[~sure]),
    }
    if not images.unlabelled:
        figures["calibration_error_before"] = calibration_error(before.max(1), right)
        figures["calibration_error"] = calibration_error(after.max(1), right)
    return figures


def calibration_error(claimed: np.ndarray, right: np.ndarray) -> float:
    """In points: the mean gap between probability and accuracy, in ten bins of equal width."""
    claimed = np.nan_to_num(claimed)
    bins = np.clip(claimed * _BINS, 0, _BINS - 1).astype(int)
    return 100 * float(np.abs(np.bincount(bins, right - claimed)).sum()) / len(right)


def _percent(right: np.ndarray) -> float | None:
    return 100 * int(right.sum()) / len(right) if len(right) else None
