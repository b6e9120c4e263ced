"""The report's terms of art in plain words, to be given where each first appears."""

import re

# Each term, the pattern that finds it, and its meaning.
_TERMS = (
    ("Baseline", r"baseline", "what you would have without prunery: a small standard net "
     "(MobileNetV3-small at 128 pixels), trained on the same photos, in ONNX Runtime"),
    ("Dense model", r"dense", "the model with nothing removed"),
    ("Pruning", r"\bprun(?:ed|ing)", "removing the weights that matter least"),
    ("Weights", r"weights", "the numbers that a model has learnt"),
    ("Test images", r"test (?:image|photo|picture|acc|agr)", "kept aside for the final score"),
    ("Validation images", r"validation", "kept out of training, to check on it and choose a model"),
    ("Agreement", r"agreement", "the share of images that get the unpruned model's answer"),
    ("Points", r"\d points|, points", "from 90% to 91% is one point"),
    ("95% interval", r"95% interval", "where the true figure very likely lies"),
    ("Standard error", r"standard error", "how far luck in the choice of images typically moves a "
     "figure"),
    ("The engine", r"engine", "prunery's own program for running a model"),
    ("ONNX Runtime", r"ONNX Runtime", "a widely used program for running models"),
    ("float32, int16, int8", r"float32|int16|int8", "numbers of 32, 16 and 8 bits; fewer bits "
     "are smaller and often faster, but less exact"),
    ("Multiplications", r"multiplications", "for one image, zero weights included: a count, "
     "not a speed"),
    ("RAM", r"\bRAM\b", "a board's working memory, here for the model alone"),
    ("Flash", r"\bflash\b", "where a board keeps its program, here the model's weights and code"),
    ("Sparsity", r"spars(?:e|ity)", "the share of the weights that are removed"),
    ("Filter", r"filters", "the weights that make one of a layer's outputs"),
    ("Epoch", r"epoch", "one round of training, about one pass over the training images"),
    ("Training loss", r"training loss", "how far the answers are from the labels; lower is better"),
    ("Tune", r"\d tune\b", "teach your classes to a net that was trained on other photos"),
    ("Recover", r"\d recover\b", "train again, after a part of the net was cut away"),
    ("Seed", r"\bseed\b", "the number that fixes a run's random choices"),
)  # fmt: skip


class Terms:
    """For one page, or one summary in the terminal."""

    def __init__(self) -> None:
        self._unexplained = list(_TERMS)

    def new_in(self, text: str) -> list[tuple[str, str]]:
        """Each term that `text` is the first to use, with its meaning, in order of appearance."""
        found = sorted(
            (match.start(), term)
            for term in self._unexplained
            if (match := re.search(term[1], text, re.IGNORECASE))
        )
        for _, term in found:
            self._unexplained.remove(term)
        new = [(name, f"{meaning}.") for _, (name, _, meaning) in found]
        # A meaning may use other terms.
        return new and new + self.new_in(" ".join(meaning for _, meaning in new))
