import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import prunery
from prunery.cli.main import main
from prunery_runtime.graph.model_file import read_model, write_model
from tests.helpers import blobs, lived_in, relative_error, result_of
from tests.nets import tiny


@pytest.fixture(scope="module")
def int16_run(tmp_path_factory, pruned_run):
    out = tmp_path_factory.mktemp("int16")
    assert (
        main(f"prune --config {pruned_run}/config.yaml --quantize int16 --out {out}".split()) == 0
    )
    return out


def test_a_run_delivers_int16_and_records_both_accuracies(cli, npz, int16_run, pruned_run):
    result, plain = result_of(int16_run), result_of(pruned_run)
    facts = result["quantization"]
    assert read_model(int16_run / "model.prunery").ranges is not None
    assert "quantization" not in plain
    assert result["weights_digest"] == plain["weights_digest"]
    assert facts["float_test_accuracy"] == plain["test_accuracy"]
    assert facts["float_val_accuracy"] == plain["val_accuracy"] <= result["val_accuracy"] + 0.2
    assert result["logit_error"] < 1e-5 < facts["logit_error"] < 0.05
    assert (
        result["file_bytes"] == (int16_run / "model.prunery").stat().st_size < plain["file_bytes"]
    )
    scores = json.loads(cli(f"eval {int16_run} --dataset {npz} --json").out)
    assert scores["accuracy"] == result["test_accuracy"]
    assert "In int16 it scores" in (int16_run / "report.html").read_text()


def test_a_lost_int16_model_comes_back_the_same(cli, int16_run):
    shutil.copytree(int16_run, "o", ignore=shutil.ignore_patterns("model.prunery"))
    cli("prune --config o/config.yaml --out o")
    assert Path("o/model.prunery").read_bytes() == (int16_run / "model.prunery").read_bytes()


def test_every_command_takes_an_int16_file(cli, int16_run):
    Image.fromarray(blobs()["x_test"][1]).save("green.png")
    assert json.loads(cli(f"predict {int16_run} green.png --json").out)[0]["label"] == "green"
    for name in ("m.onnx", "m.pt2"):
        assert json.loads(cli(f"export {int16_run} --out {name} --json").out)["logit_error"] < 1e-5
    images = torch.randn(4, 3, 8, 8)
    served = prunery.Engine(int16_run)(images.numpy())
    assert relative_error(served, prunery.load(int16_run)(images)) < 0.02


def test_quantize_gives_what_the_run_gives_and_may_be_repeated(cli, npz, pruned_run, int16_run):
    for _ in range(2):
        assert "smaller" in cli(f"quantize {pruned_run} --dataset {npz} --out q.prunery").out
    assert Path("q.prunery").read_bytes() == (int16_run / "model.prunery").read_bytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("float --out float", "the model itself"),
        ("float --out notes", "not what this command wrote"),
        ("float --out other", "not what this command wrote"),
        ("float --out q.onnx", "another format"),
        ("other --out q", "int16 already"),
        ("bare --out q", "no normalisation"),
        ("float --out q --dataset pets.npz", "classes that the model lacks"),
    ],
)
def test_quantize_refuses_and_loses_nothing(cli, npz, pruned_run, words, message):
    shutil.copy(pruned_run / "model.prunery", "float")
    write_model(replace(read_model("float"), preprocess=None), "bare")
    prunery.save(tiny(), torch.randn(8, 3, 8, 8), "other", quantize="int16")
    np.savez("pets.npz", **blobs() | {"classes": np.array(["cat", "dog", "owl"])})
    Path("notes").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in cli(f"quantize --dataset {npz} {words}", 2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_example_that_is_not_real_images_keeps_16_bit_weights(recwarn):
    coarse = torch.rand(16, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    pictures = torch.nn.functional.interpolate(coarse, 8, mode="bilinear")
    model = lived_in(tiny(), pictures)
    save = partial(prunery.save, model, preprocess={}, quantize="int16")
    assert relative_error(prunery.load(save(pictures, "m"))(pictures), model(pictures)) > 1e-4
    assert not [each for each in recwarn if each.category is prunery.PruneryWarning]
    cases = {"noise": torch.rand(16, 3, 8, 8), "cannot give": 3 * pictures, "under": pictures[:1]}
    for words, example in cases.items():
        with pytest.warns(prunery.PruneryWarning, match=words):
            save(example, "m")
        assert relative_error(prunery.load("m")(pictures), model(pictures)) < 1e-4
    with pytest.raises(prunery.PruneryError, match="give normalised images"):
        save(255 * pictures, "raw")


@pytest.mark.parametrize("number", ["none", "int16"])
def test_an_array_as_the_example_gives_the_tensors_file(number):
    images = torch.randn(16, 3, 8, 8)
    save = partial(prunery.save, lived_in(tiny(), images), quantize=number)
    assert save(images.double().numpy(), "array").read_bytes() == save(images, "m").read_bytes()


def test_save_calibrates_on_the_example_and_refuses_a_blank_one():
    images = torch.randn(32, 3, 8, 8)
    model = lived_in(tiny(), images)
    engine = prunery.Engine(prunery.save(model, images, "m", quantize="int16"))
    assert 1e-5 < relative_error(engine(images.numpy()), model(images)) < 0.05
    for example, number, message in ((0 * images, "int16", "blank"), (images, "int8", "int16")):
        with pytest.raises(prunery.PruneryError, match=message):
            prunery.save(model, example, "refused", quantize=number)
    assert not Path("refused").exists()
