"""Ranked answers, their calibrated probabilities, and when they are sure."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery_runtime.graph.confidence import Confidence, spreads
from prunery_runtime.graph.model_file import read_model, write_model

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 6, 6), np.uint8)
PLAIN = prunery.Preprocess(0.5, 0.1)


def saved(outputs, ending=(), confidence=None):
    """An engine, and the logits of its classes for PIXELS."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, outputs))
    images = torch.from_numpy(PLAIN.normalise(PIXELS))
    logits = model(images).detach()
    prunery.save(model.extend(ending), images, "m", preprocess=PLAIN)
    write_model(replace(read_model("m"), confidence=confidence), "m")
    return prunery.Engine("m", 1), logits if outputs > 1 else torch.hstack([0 * logits, logits])


@pytest.mark.parametrize("confidence", [None, Confidence(2.5, 0.55), Confidence(0.5, 0.8)])
@pytest.mark.parametrize(
    ("outputs", "ending"), [(3, []), (3, [nn.Softmax(1)]), (1, []), (1, [nn.Sigmoid()])]
)
def test_classes_come_in_order_with_the_temperatures_probabilities(outputs, ending, confidence):
    engine, logits = saved(outputs, ending, confidence)
    temperature, threshold = (
        (confidence.temperature, confidence.threshold) if confidence else (1, 0.5)
    )
    chances, order = (logits / temperature).softmax(1).sort(descending=True)
    ranked = engine.rank(PIXELS)
    assert [[each.index for each in row] for row in ranked] == order.tolist()
    assert np.allclose([[each.probability for each in row] for row in ranked], chances, atol=1e-5)
    assert [row[0].sure for row in ranked] == (chances[:, 0] >= threshold).tolist()
    assert not any(each.sure for row in ranked for each in row[1:])
    assert engine.predict(PIXELS) == [row[0] for row in ranked]
    assert engine.rank_fitted(PIXELS, 2) == [row[:2] for row in ranked]
    # A second engine comes from the cache.
    assert prunery.Engine("m", 1).rank(PIXELS, 99) == ranked


def test_a_blank_picture_is_not_sure_even_if_the_model_was_never_calibrated():
    engine, _ = saved(1)
    frames = [np.full((6, 6, 3), colour, np.uint8) for colour in (0, 255, (200, 30, 90))]
    answers = engine.predict([*frames, PIXELS[0] // 64])
    assert all(each.probability > 0.5 and not each.sure for each in answers)


def test_the_spread_is_that_of_the_liveliest_channel_and_the_limit_itself_is_enough():
    assert np.allclose(spreads(PIXELS), PIXELS.std((2, 3)).max(1))
    striped = np.zeros((2, 3, 6, 6), np.uint8)
    striped[0, 1, :3], striped[1, :, :3] = 10, 9
    engine, _ = saved(3, confidence=Confidence(least_spread=5))
    assert [row[0].sure for row in engine.rank_fitted(striped)] == [True, False]


def test_ranking_refuses_what_it_cannot_take():
    engine, _ = saved(3)
    assert engine.rank_fitted(PIXELS[:0]) == engine.rank([]) == []
    for top in (0, -1, 1.5):
        with pytest.raises(prunery.PruneryError, match="top must be"):
            engine.rank(PIXELS, top)
    for pixels in (PIXELS[0], PIXELS / 255):
        with pytest.raises(prunery.PruneryError, match="Fitted pictures are uint8"):
            engine.rank_fitted(pixels)
