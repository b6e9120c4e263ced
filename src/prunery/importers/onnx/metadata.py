"""What an ONNX file's metadata says of its classes and its pixels."""

import json
from typing import NamedTuple

import onnx

from prunery_runtime.images.preprocess import PIXELS, Preprocess

# The image entries of ONNX's MetadataProps.md, whose keys and values ignore case.
_FORMAT, _GAMMA, _RANGE = (
    "Image.BitmapPixelFormat",
    "Image.ColorSpaceGamma",
    "Image.NominalPixelRange",
)
_RANGES = {
    "nominalrange_0_255": PIXELS["0-255"],
    "normalized_0_1": PIXELS["0-1"],
    "normalized_1_1": PIXELS["signed"],
    "nominalrange_16_235": Preprocess((-16 / 219,), (1 / 219,)),
}
_FOLLOWED = {_FORMAT: ("gray8", "rgb8", "bgr8"), _GAMMA: ("srgb",), _RANGE: tuple(_RANGES)}


class Recorded(NamedTuple):
    classes: tuple[str, ...] | None
    preprocess: Preprocess | None
    blue_first: bool


def is_ours(proto: onnx.ModelProto) -> bool:
    return proto.producer_name == "prunery"


def recorded(proto: onnx.ModelProto) -> Recorded:
    noted = {each.key.lower(): each.value for each in proto.metadata_props}
    image = {key: noted.get(key.lower(), "").lower() for key in _FOLLOWED}
    for key, value in image.items():
        if value and value not in _FOLLOWED[key]:
            raise ValueError(
                f"its {key} is {noted[key.lower()]!r}, and prunery cannot prepare such pictures"
            )
    # What `prunery export` notes. Other tools may mean something else by the same keys.
    own = noted if is_ours(proto) else {}
    classes, preprocess = (json.loads(own.get(key, "null")) for key in ("classes", "preprocess"))
    return Recorded(
        classes and tuple(map(str, classes)),
        Preprocess(**preprocess) if preprocess else _RANGES.get(image[_RANGE]),
        image[_FORMAT] == "bgr8",
    )
