"""Running the small planes at a network's end for several images at once.

A 3x3 plane fills a fraction of a vector. With the images side by side in each pixel it fills
several, and each weight is read once for all of them. Large planes would only leave the cache.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from prunery_runtime.engine.lowering.geometry import Geometry
from prunery_runtime.engine.lowering.steps import (
    FromPlanes,
    Interleave,
    Lowered,
    Step,
    Sums,
)

LARGEST_PLANE = 80
_LEAST_SHARE_OF_THE_WEIGHTS = 0.1


def stacked(lowered: Lowered, images: int) -> Lowered | None:
    """The steps up to the last `Interleave` run for each image, and the rest once for all.

    None if there is little to gain.
    """
    steps = lowered.steps
    cut = 1 + max(n for n, step in enumerate(steps) if not n or not _is_small(step))
    weights = [step.matrix.values.size if isinstance(step, Sums) else 0 for step in steps]
    shared = sum(
        n for n, step in zip(weights[cut:], steps[cut:], strict=True) if step.kernel != "linear"
    )
    if lowered.scales is None or shared <= _LEAST_SHARE_OF_THE_WEIGHTS * sum(weights):
        return None
    read, count = np.zeros(lowered.plane_count, bool), lowered.plane_count
    read[np.concatenate([step.reads() for step in steps[cut:]])] = True
    moved, sources, copies = np.arange(count), [np.arange(count)], []
    for step in steps[:cut]:
        if len(planes := step.out[read[step.out]]):
            out = moved[planes] = count + np.arange(len(planes))
            # A step may overwrite the input's copy, so that must lie among planes like its own.
            wide = replace(step.geometry, images=images, packed=False)
            copies.append(Interleave(step.name, wide, out, planes, step.geometry, 0 * planes))
            sources.append(planes)
            count += len(planes)
    tail = [_side_by_side(step, images, moved) for step in steps[cut:]]
    return Lowered([*steps[:cut], *copies, *tail], count, lowered.scales[np.concatenate(sources)])


def _is_small(step: Step) -> bool:
    source = step.source_geometry if isinstance(step, FromPlanes) else step.geometry
    longest = max(step.geometry.length, source.length)
    return longest <= LARGEST_PLANE and step.kernel not in ("attention", "depthwise")


def _side_by_side(step: Step, images: int, moved: np.ndarray) -> Step:
    geometries: dict[str, Any] = {
        n: replace(v, images=images) for n, v in vars(step).items() if type(v) is Geometry
    }
    return replace(step.reading(moved), **geometries)
