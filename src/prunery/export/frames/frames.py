"""The C that a back end puts in its header and its source, to take a camera's frame."""

import math
import textwrap
from fractions import Fraction
from typing import Any

from prunery.export.c_text import templates_of
from prunery.export.frames.filters import SPANS, samples
from prunery_runtime.graph.model_file import ModelFile
from prunery_runtime.images.preprocess import Preprocess

# Within these two, frame.c's places fit in 32 bits.
LONGEST_SIDE, _LONGEST_SCALED_SIDE = 4096, 16384
# Columns are summed this many at a time, for each pixel of the filter's span.
_COLUMNS_A_SPAN = 24
# What `fitting_room` holds beside its two arrays.
_PLAN_BYTES = 4 * (2 * 9 + 4)
_TEMPLATES = templates_of("prunery.export.frames")


def takes_frames(model: ModelFile) -> bool:
    """If not, a back end leaves out `frame_code`, and its `classify` returns -1."""
    channels, *sides = model.graph.input_shape
    takes_pictures = model.preprocess and channels in (1, 3) and max(sides) <= LONGEST_SIDE
    return bool(takes_pictures) and model.graph.output_shape[1:] == (1, 1)


def frame_declarations(model: ModelFile, name: str) -> str:
    """The types and `classify`, for inside the header's `extern "C"`."""
    return _render("frame.h", model, name)


def frame_code(model: ModelFile, name: str) -> str:
    """`frame_is_valid`, `fitted_row`, `spread`, `spread_add` and `is_blank`, all static.

    It goes after the header, stddef.h and stdint.h.
    """
    return _render("frame.c", model, name)


def frame_room_bytes(model: ModelFile) -> int:
    """The working memory of `fitted_row`, which must be aligned to 4."""
    return _fitting(model)["room_bytes"]


def _fitting(model: ModelFile) -> dict[str, Any]:
    _, height, width = model.graph.input_shape
    preprocess = model.preprocess or Preprocess()
    resize, resample = preprocess.resize or (), preprocess.resample or "bilinear"
    least_down, least_across = (resize[0], resize[-1]) if resize else (height, width)
    span = SPANS[resample]
    shrinking = LONGEST_SIDE / (least_down if resize else max(height, width))
    most_rows = 1 if resample == "nearest" else math.ceil(span * max(shrinking, 1))
    most_rows, columns = min(most_rows, LONGEST_SIDE), _COLUMNS_A_SPAN * span
    return {
        "resize": resize,
        "resample": resample,
        "span": span,
        "samples": textwrap.indent(textwrap.fill(str(samples(resample))[1:-1], 92), " " * 8),
        "longest_ratio": _LONGEST_SCALED_SIDE // least_down,
        "has_margins": least_down < height or least_across < width,
        "keeps_its_size": resize in ((), (height, width), (min(height, width),)),
        "columns": columns,
        "most_rows": most_rows,
        "room_bytes": _PLAN_BYTES + 4 * math.ceil((3 * columns + most_rows) / 2),
    }


def _render(template: str, model: ModelFile, name: str) -> str:
    _, height, width = shape = model.graph.input_shape
    least_spread = model.confidence_or_default.least_spread
    return _TEMPLATES.get_template(template).render(
        name=name,
        NAME=name.upper(),
        shape=shape,
        takes_frames=takes_frames(model),
        longest_side=LONGEST_SIDE,
        least_variance=math.ceil((Fraction(least_spread) * height * width) ** 2),
        **_fitting(model),
    )
