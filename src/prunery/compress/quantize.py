"""Making a model int16 within a small loss of accuracy."""

import torch

from prunery.compress.checks import validation_checks
from prunery.compress.labelled import LabelledImages
from prunery.compress.quantization.int16 import faithful_int16
from prunery.export.to_engine import to_engine
from prunery.runs.result import Quantization
from prunery_runtime.graph.model_file import ModelFile


def quantize(model: ModelFile, images: LabelledImages) -> tuple[ModelFile, Quantization]:
    """The int16 model, or a QuantizationError."""
    checks, threads = validation_checks(images), torch.get_num_threads()
    found = faithful_int16(model, images.calibration(), checks, threads)
    return found.model, {
        "number": "int16",
        "val_images": len(images.val),
        "float_val_accuracy": found.float_accuracy,
        "int16_val_accuracy": found.agreement.accuracy,
        "float_test_accuracy": images.accuracy(to_engine(model, threads), images.test),
        "logit_error": found.agreement.logit_error,
        "fine": found.fine,
        "wide": found.wide,
    }
