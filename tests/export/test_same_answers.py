"""Every format, used as the manual prints it, answers as the engine does."""

import io
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import prunery
from prunery_runtime.graph.confidence import Confidence
from prunery_runtime.graph.model_file import read_model, write_model
from prunery_runtime.images.decode import decode
from tests.export.building import examples, output_of, run_js
from tests.export.cases import HOSTILE

# Channels, outputs and what follows them, names, the way of fitting, and the number type.
MODELS = {
    "one logit, squashed": (3, 1, [], ["猫"], {"resize": (6, 9)}, "none"),
    "one sigmoid, grey": (1, 1, [nn.Sigmoid()], HOSTILE[:2], {"resample": "bicubic"}, "int16"),
    "softmax, shorter side": (3, 5, [nn.Softmax(1)], HOSTILE, {"resize": 11}, "none"),
    "log-softmax, margin, no names": (3, 3, [nn.LogSoftmax(1)], None, {"resize": (4, 12)}, "int16"),
    "sigmoids, maps of one pixel": (
        3,
        4,
        [nn.Sigmoid(), nn.Unflatten(1, (4, 1, 1))],
        "abcd",
        {},
        "none",
    ),
}


def odd_pictures():
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6

    def drawn(size, depth=3):
        coarse = Image.fromarray(random.integers(0, 256, (3, 4, depth), np.uint8))
        return coarse.resize(size, Image.Resampling.BILINEAR)

    for picture, options in [
        (drawn((60, 11)), {"format": "PNG"}),
        (drawn((13, 41), 4), {"format": "PNG"}),
        (drawn((30, 17)), {"format": "JPEG", "exif": exif}),
        (drawn((20, 20)).convert("CMYK"), {"format": "JPEG"}),
        (drawn((9, 14)).quantize(4), {"format": "GIF", "transparency": 1}),
        (Image.fromarray(random.integers(0, 30000, (2, 3), np.uint16)), {"format": "PNG"}),
    ]:
        picture.save(content := io.BytesIO(), **options)
        yield content.getvalue()


@torch.no_grad()
def save_odd_model(channels, outputs, ending, names, fitting, number):
    """Its scores depend on where things are, and are centred, so that classes vary."""
    preprocess = prunery.Preprocess((0.3, 0.5, 0.6)[:channels], 0.25, **fitting)
    pixels = np.stack([preprocess.fit(each, (channels, 6, 9)) for each in odd_pictures()])
    images = torch.from_numpy(preprocess.normalise(pixels))
    model = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.Flatten(), nn.Linear(112, outputs))
    model[2].weight *= 1.5 / model(images).std(0)[:, None]
    model[2].bias -= model(images).mean(0)
    example = torch.cat([images, images.flip(3)])
    path = "runs/photos/model.prunery"
    prunery.save(model.extend(ending), example, path, names, preprocess, quantize=number)
    # A sigmoid for each class is never given another temperature.
    confidence = Confidence(1 if outputs == 4 else 1.6, 0.67, 8)
    write_model(replace(read_model(path, keep_sparse=True), confidence=confidence), path)
    return prunery.Engine(path, 1)


def parsed(printed):
    label, percent, doubt = re.fullmatch(r"(.*) (\d+)%(, not sure)?\n", printed, re.S).groups()
    return label, int(percent), not doubt


@pytest.mark.parametrize("case", MODELS)
def test_every_format_gives_the_engines_answers(case, cli, capsys):
    engine, pictures = save_odd_model(*MODELS[case]), list(odd_pictures())
    sections = {name: examples(name) for name in ("C", "The web", "ONNX", "PyTorch")}
    for command, *_ in sections.values():
        cli(command.removeprefix("prunery ").replace("site", "web"))
    Path("main.c").write_text(sections["C"][1])
    compiling, running = sections["C"][2].splitlines()
    output_of(compiling.replace("-O2 -march=native", "").split())
    decoded = [np.asarray(decode(each)) for each in pictures]
    in_node = run_js(
        """const { predict } = await load();
        return given.map((each) => predict({ ...each, data: Uint8Array.from(each.data) }));""",
        [{"data": p.ravel().tolist(), "height": len(p), "width": p.shape[1]} for p in decoded],
    )
    expected = engine.predict(pictures)
    assert len({each.label for each in expected}) > 1
    for picture, rgb, answer, from_node in zip(pictures, decoded, expected, in_node, strict=True):
        Path("photo.png").write_bytes(picture)
        rgb.tofile("photo.rgb")
        found = {"The web": (from_node["label"], 100 * from_node["probability"], from_node["sure"])}
        for name in ("Python without torch", "ONNX", "PyTorch"):
            exec(examples(name)[-1], {})
            found[name] = parsed(capsys.readouterr().out)
        command = running.replace("8 8", f"{rgb.shape[1]} {len(rgb)}")
        found["C"] = parsed(output_of(["sh", "-c", command]).decode())
        # C's and the page's resizing may round a pixel otherwise than Pillow's does.
        percent = pytest.approx(100 * answer.probability, abs=2)
        assert found == dict.fromkeys(found, (answer.label, percent, answer.sure))


@pytest.mark.parametrize(
    ("resize", "words", "macros"),
    [
        (None, "largest centred part", {}),
        (11, "shorter side to 11", {"SHORTER_SIDE": "11"}),
        ((6, 9), "whole of it to 9 wide and 6 high", {"ROWS": "6", "COLUMNS": "9"}),
        ((7, 12), "squash it to 12 wide and 7 high", {"ROWS": "7", "COLUMNS": "12"}),
    ],
)
def test_the_c_export_says_how_to_fit_a_picture(resize, words, macros, cli):
    save_odd_model(3, 1, [], None, {"resize": resize, "resample": "lanczos"}, "none")
    printed, header = (
        cli("export runs/photos --format c --out c").out,
        Path("c/model.h").read_text(),
    )
    for text in (" ".join(each.split()) for each in (printed, header)):
        assert words in text and "lanczos" in text
    assert dict(re.findall(r"#define MODEL_RESIZE_(\w+) (\d+)", header)) == macros
    assert "logit of the second class" in header
    mean = re.findall(r"MODEL_MEAN \{(.*)\}", header)[0]
    assert json.loads(f"[{mean.replace('.e', 'e').replace('f', '')}]") == [0.3, 0.5, 0.6]
