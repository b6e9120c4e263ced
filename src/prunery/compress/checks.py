"""The images on which a quantised model is held to its float twin."""

from functools import partial

from prunery.compress.labelled import LabelledImages, batches
from prunery.compress.quantization.agreement import Checks


def validation_checks(images: LabelledImages) -> Checks:
    val = partial(batches, images.val, images.shape, images.preprocess)
    return Checks(val, images.probes(), images.val.labels.numpy())
