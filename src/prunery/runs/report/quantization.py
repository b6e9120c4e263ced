"""What int16 did to a model, in words."""

from prunery.runs.result import Quantization, measure, score_words
from prunery_runtime.errors import name_some


def quantization_reasons(facts: Quantization, unlabelled: bool | None = None) -> list[str]:
    scores = (
        f"{score_words(facts['int16_val_accuracy'], unlabelled)} on {facts['val_images']:,} "
        f"validation images, against {facts['float_val_accuracy']:.2f}% in float32"
    )
    kept = (
        ("have 16-bit weights", facts["weights_16bit"]),
        ("compute in float32", facts["in_float32"]),
    )
    return [
        f"In int16 it {scores}.",
        *(
            f"To hold its {measure(unlabelled)}, these layers {how}: {name_some(n)}."
            for how, n in kept
            if n
        ),
    ]
