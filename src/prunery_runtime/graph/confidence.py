"""How far a model's answers may be trusted."""

from dataclasses import dataclass

from prunery_runtime.graph.checks import require


@dataclass(frozen=True)
class Confidence:
    """Logits are divided by `temperature` before the softmax.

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
