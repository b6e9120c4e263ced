"""Giving a model file its confidence, by validation images alone."""

from dataclasses import replace

import numpy as np
import torch

from prunery.compress.confidence.rules import least_spread_for, temperature_for, threshold_for
from prunery.compress.labelled import LabelledImages
from prunery.data.history import TRAIN, History
from prunery.data.split import Split, unit_scale
from prunery_runtime.graph.confidence import Confidence, probabilities, spreads
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.images.preprocess import ImageShape

_IMAGES_FOR_THE_SPREAD = 256


def with_confidence(model: ModelFile, outputs: np.ndarray, images: LabelledImages) -> ModelFile:
    """`outputs` are the model's for all the validation images, in float32: int16 is held to the
    same probabilities, and so both forms get one confidence."""
    outputs, val = outputs.reshape(len(outputs), -1), images.val
    finite = np.isfinite(outputs).all(1)
    if not finite.any():
        return model
    fresh = finite & (History().after([images.train]).sides(val) != TRAIN)
    # A model's own answers, and images that it has learnt, flatter it.
    may_sharpen = not (images.unlabelled or images.val_may_be_seen)
    temperature = temperature_for(
        outputs[fresh], val.labels.numpy()[fresh], model.ending, may_sharpen=may_sharpen
    )
    threshold = threshold_for(probabilities(outputs[finite], model.ending, temperature))
    some = val.select(val.spread(_IMAGES_FOR_THE_SPREAD))
    least_spread = least_spread_for(spreads_of(some, images.shape))
    return replace(model, confidence=Confidence(temperature, threshold, least_spread))


def spreads_of(split: Split, shape: ImageShape) -> np.ndarray:
    # A Dataset that augments must not move the run's generator.
    with torch.random.fork_rng(devices=[]):
        chunks = (255 * unit_scale(each).numpy() for each in split.chunks(shape))
        return np.concatenate([spreads(each) for each in chunks])
