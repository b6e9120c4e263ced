"""A run's test images as pictures: whether they get the counted labels when sent as a user sends
them, and those whose answer pruning changed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from prunery.commands.run.thumbnails import as_bytes, thumbnails
from prunery.data.dataset import Data
from prunery.data.pipelines import SAME_PIXELS
from prunery.data.split import unit_scale
from prunery.runs.result import PictureCheck
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError
from prunery_runtime.images.decode import ImageLike

_PICTURES = 128
_THUMBNAILS = {"lost": 12, "gained": 6, "still wrong": 6}


def check_pictures(engine: Engine, data: Data, counted: np.ndarray) -> PictureCheck:
    """`counted` has the class that the report counted for each test image."""
    test = data.test
    positions = test.spread(_PICTURES).tolist()
    facts: PictureCheck = {"pictures": len(positions), "originals": test.originals is not None}
    try:
        served = [each.label for each in engine.predict(_pictures(data, positions))]
    except PruneryError as error:
        return facts | {"error": str(error)}
    differing = [
        n for n, label in zip(positions, served, strict=True) if label != data.classes[counted[n]]
    ]
    truth = [data.classes[label] for label in test.labels[positions].tolist()]
    facts |= {
        "differing": len(differing),
        "counted_right": int((counted[positions] == test.labels[positions].numpy()).sum()),
        "served_right": sum(a == b for a, b in zip(served, truth, strict=True)),
    }
    if differing:
        facts |= {"example": test.name(differing[0]), "cause": _cause(data, differing[0])}
    return facts


def _pictures(data: Data, positions: list[int]) -> Iterator[ImageLike]:
    for position in positions:
        original = data.test.original(position)
        yield as_bytes(data.test, [position])[0] if original is None else original


def _pixels(data: Data, position: int) -> np.ndarray:
    return unit_scale(data.test.images(torch.tensor([position])))[0].numpy()


def _cause(data: Data, position: int) -> str:
    """A key of the verdict's explanations."""
    scored, *again = (_pixels(data, position) for _ in range(8))
    if any(not np.array_equal(scored, each) for each in again):
        return "random"
    if scored.min() < -0.02 or scored.max() > 1.02:
        return "scale"
    fitted = data.preprocess.fit(next(_pictures(data, [position])), data.shape) / 255
    apart, reversed_apart = (np.abs(each - scored).mean() for each in (fitted, fitted[::-1]))
    if apart <= SAME_PIXELS:
        return "rounding"
    return "blue first" if reversed_apart < apart / 2 else "pixels"


def changed_images(data: Data, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    """Every change, and a picture for an even sample of each kind."""
    labels = data.test.labels.numpy()
    kinds = np.select([before == labels, after == labels], ["lost", "gained"], "still wrong")
    changes = []
    for kind, most in _THUMBNAILS.items():
        positions = np.flatnonzero((before != after) & (kinds == kind))
        shown = positions[:: max(1, -(-len(positions) // most))].tolist()
        jpegs = dict(zip(shown, thumbnails(data.test, shown), strict=True))
        for position in positions.tolist():
            names = (data.classes[each[position]] for each in (labels, before, after))
            change = dict(zip(("label", "before", "after"), names, strict=True))
            change |= {"kind": kind, "image": data.test.name(position)}
            changes.append(change | ({"jpeg": jpegs[position]} if position in jpegs else {}))
    return {"changes": changes}
