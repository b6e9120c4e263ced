"""How far a model's answers may be trusted."""

from dataclasses import dataclass

import numpy as np

from prunery_runtime.graph.checks import require


@dataclass(frozen=True)
class Confidence:
    """Logits are divided by `temperature` before the softmax. Outputs that are probabilities stay
    as they are at a temperature of 1, and at any other their logarithms are the logits.

    An answer is sure if its probability is at least `threshold`, and the picture is not blank: in
    some channel, the standard deviation of the fitted pixels, 0 to 255, is at least `least_spread`.
    """

    temperature: float = 1.0
    threshold: float = 0.0
    least_spread: float = 0.0

    def __post_init__(self) -> None:
        require(0.01 <= self.temperature <= 100, "its temperature is not from 0.01 to 100")
        require(0 <= self.threshold <= 1, "its threshold is not from 0 to 1")
        require(0 <= self.least_spread <= 128, "its least spread is not from 0 to 128")

    def is_sure(self, chances: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """For each picture, from its `probabilities` at this temperature and its `spreads`."""
        return (chances.max(1) >= self.threshold) & (spread >= self.least_spread)


# For a model that was never calibrated: likelier than not, and more than a dark frame's noise.
UNCALIBRATED = Confidence(temperature=1.0, threshold=0.5, least_spread=4.0)


def class_scores(outputs: np.ndarray, ending: str) -> np.ndarray:
    """A single output speaks for the second of two classes."""
    outputs = outputs.astype(float)
    if outputs.shape[1] > 1:
        return outputs
    return np.hstack([1 - outputs if ending == "probabilities" else 0 * outputs, outputs])


def probabilities(outputs: np.ndarray, ending: str, temperature: float = 1.0) -> np.ndarray:
    scores = class_scores(outputs, ending)
    if ending == "probabilities":
        if temperature == 1:
            return scores
        scores = np.log(np.maximum(scores, np.finfo(float).tiny))
    powers = np.exp((scores - scores.max(1, keepdims=True)) / temperature)
    return powers / powers.sum(1, keepdims=True)


def spreads(pixels: np.ndarray) -> np.ndarray:
    """Each picture's largest standard deviation in a channel, for NCHW from 0 to 255."""
    planes = pixels.reshape(*pixels.shape[:2], -1).astype(float)
    # The sums of bytes are exact in any order, so every language can get the same bits.
    count, total = planes.shape[2], planes.sum(2)
    squares = np.einsum("ncp,ncp->nc", planes, planes)
    return np.sqrt(np.maximum(count * squares - total * total, 0).max(1)) / count
