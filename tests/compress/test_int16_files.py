"""Rounding, and the packed file."""

import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import prunery
from prunery.compress.quantization.calibrate import calibrate
from prunery.compress.quantization.int16 import to_int16
from prunery.importers.capture.capture import capture
from prunery.importers.models.build import build_model
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model
from prunery_runtime.graph.shrink import shrink
from prunery_runtime.graph.tensors import RoundedTensor
from tests.helpers import ROOT, lived_in, relative_error, weights_of
from tests.nets import tiny
from tests.runtime.engine.cases import saved_as_int16

IMAGES = torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0))
FIXTURES = ROOT / "tests" / "fixtures"


@given(
    arrays(np.float32, (3, 2, 2, 2), elements=st.floats(-64, 64, width=32)),
    st.sampled_from([8, 16]),
)
def test_rounding_is_within_half_a_step_of_its_row_and_keeps_zeros(weight, bits):
    rounded = np.asarray(RoundedTensor.rounding(weight, bits))
    step = np.abs(weight).max((1, 2, 3), keepdims=True) / (127 << bits - 8) * 1.22
    assert (np.abs(rounded - weight) <= 0.51 * step + 1e-14).all()
    assert not rounded[weight == 0].any()


def test_a_file_gives_back_exactly_what_was_written():
    graph = shrink(capture(prunery.prune_weights(lived_in(tiny(), IMAGES), 0.5), IMAGES))
    convs = [n for n, node in enumerate(graph.nodes) if node.op == "conv"]
    model = ModelFile(graph, ("a", "b", "猫"), prunery.Preprocess(0.5, 2))
    written = to_int16(model, calibrate(graph, [IMAGES]), convs[:1], convs[1:2])
    write_model(written, "m")
    read = read_model("m")
    assert (read.classes, read.preprocess) == (model.classes, model.preprocess)
    assert read.ranges.in_float32 == {convs[1]}
    np.testing.assert_equal(dict(read.ranges.exponents), dict(written.ranges.exponents))
    for ours, theirs in zip(read.graph.nodes, written.graph.nodes, strict=True):
        np.testing.assert_equal(ours.tensors, {r: np.asarray(t) for r, t in theirs.tensors.items()})


@pytest.mark.parametrize("sparsity", [0.7, 0.9, 0.97, 0.98, 0.99])
@torch.no_grad()
def test_the_file_keeps_to_its_bytes_for_each_weight_and_channel(sparsity):
    model = build_model("resnet20", 10, (3, 16, 16))
    for weight in (each for each in model.parameters() if each.ndim > 1):
        weight *= torch.rand_like(weight) >= sparsity
    size = os.path.getsize(saved_as_int16(lived_in(model, IMAGES), IMAGES))
    each = 2 if sparsity <= 0.97 else 2.5
    assert size <= each * weights_of(model).count_nonzero() + 4 * 698 + 2000


def test_damage_anywhere_is_refused_by_name():
    whole = Path(saved_as_int16(tiny().eval(), IMAGES)).read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    expected, refused = prunery.Engine("m")(IMAGES.numpy()), 0
    for at in range(start, len(whole), 7):
        Path("damaged").write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
        try:
            # A stream's last byte has spare bits.
            assert np.array_equal(prunery.Engine("damaged")(IMAGES.numpy()), expected)
        except prunery.PruneryError as error:
            refused += "damaged is not a usable" in str(error)
    assert refused > 0.97 * (len(whole) - start) / 7
    Path("cut").write_bytes(whole[:-9])
    with pytest.raises(prunery.PruneryError, match="cut is not a usable"):
        prunery.Engine("cut")


def test_a_tiny_file_cannot_unpack_to_much():
    bomb = np.frombuffer(zlib.compress(b"{}") + zlib.compress(bytes(40 << 20), 9), np.uint8)
    safetensors.numpy.save_file({"packed": bomb}, "m", {"prunery": '{"format_version": 2}'})
    with pytest.raises(prunery.PruneryError, match="more than the limit"):
        prunery.Engine("m")


@pytest.mark.parametrize("level", [0, 1])
def test_blank_images_are_refused(level):
    with pytest.raises(prunery.PruneryError, match="blank"):
        saved_as_int16(tiny().eval(), torch.full((2, 3, 8, 8), float(level)))


def test_a_version_3_model_file_opens():
    known = np.load(FIXTURES / "format-3" / "answers.npz")
    path = FIXTURES / "format-3" / "byte-inputs.prunery"
    engine = prunery.Engine(path)
    assert "int8" in {step["number"] for step in engine.profile(1)}
    assert relative_error(engine(known["images"]), known["logits"]) < 0.02
    assert relative_error(prunery.load(path)(torch.tensor(known["images"])), known["logits"]) < 1e-4


def test_a_version_2_model_file_opens():
    known = np.load(FIXTURES / "format-2" / "answers.npz")
    path = FIXTURES / "format-2" / "every-operation.prunery"
    assert relative_error(prunery.Engine(path)(known["images"]), known["logits"]) < 0.01
    assert relative_error(prunery.load(path)(torch.tensor(known["images"])), known["logits"]) < 1e-4
