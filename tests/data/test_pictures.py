import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from prunery import Preprocess, PruneryError
from prunery.data.split import Split
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.images.decode import decode, pictures

PIXELS = np.random.default_rng(0).integers(0, 256, (21, 34, 3), np.uint8)


def encoded(kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "given",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.uint16) * 257,
        torch.tensor(PIXELS).permute(2, 0, 1),
        PIXELS[None],
        [bytearray(encoded())],
        encoded(),
        io.BytesIO(encoded()),
    ],
    ids=lambda given: type(given).__name__,
)
def test_one_picture_in_every_form(given):
    (picture,) = pictures(given)
    assert np.array_equal(decode(picture), PIXELS)


@pytest.mark.parametrize(
    "given",
    [
        b"secret" * 999,
        encoded()[:99],
        "a" * 9999,
        PIXELS / 64 - 2,
        PIXELS * np.nan,
        7,
        io.StringIO(),
    ],
    ids=lambda given: type(given).__name__,
)
def test_what_is_no_picture_gets_a_short_error(given):
    with pytest.raises(PruneryError) as error:
        [decode(each) for each in pictures(given)]
    assert len(str(error.value)) < 200
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "kind", "white"),
    [("a.pgm", "u2", 65535), ("a.tif", "i4", 65535), ("a.tif", "f4", 1), ("a.tif", "f4", 255)],
)
def test_deep_grey_is_scaled(name, kind, white):
    grey = PIXELS[..., 0]
    Image.fromarray((grey * (white / 255)).astype(kind)).save(name)
    assert np.array_equal(decode(name).getchannel(0), grey)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tag_of_the_wrong_type_leaves_the_photo_upright(orientation):
    def photo(*more):
        tags = [struct.pack("<HHII", 0x112, 3, 1, orientation), *more]
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        return encoded("JPEG", exif=exif)

    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(photo())))
    resolution_as_text = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    assert np.array_equal(decode(decode(photo(resolution_as_text))), upright)


@pytest.mark.parametrize("resize", [8, 11, 12, (8, 8), (13, 10)])
@pytest.mark.parametrize("resample", ["bilinear", "bicubic"])
def test_resize_is_torchvisions(resize, resample):
    way = transforms.InterpolationMode(resample)
    expected = transforms.CenterCrop(8)(transforms.Resize(resize, way)(Image.fromarray(PIXELS)))
    fitted = Preprocess(resize=resize, resample=resample).fit(PIXELS, (3, 8, 8))
    assert np.array_equal(fitted.transpose(1, 2, 0), expected)


def test_the_default_way_records_only_the_normalisation():
    assert Preprocess().as_dict() == {"mean": (0.0,), "std": (1.0,)}


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("64", 64),
        (64, 64),
        ("64x64", 64),
        ("16x64", (16, 64)),
        ("16, 64", (16, 64)),
        ([2, 3], (2, 3)),
    ],
)
def test_an_image_size_has_one_side_or_two(given, size):
    assert TrainSettings.declared()["image_size"].parse(given) == size


def test_large_images_are_read_a_few_at_a_time():
    split = Split.whole(torch.tensor, [0] * 300)
    chunks = list(split.chunks((3, 512, 512)))
    assert max(map(len, chunks)) < 8
    assert torch.cat(chunks).tolist() == list(range(300))
