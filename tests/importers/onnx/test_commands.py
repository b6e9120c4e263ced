"""An ONNX file in a run and in the commands that take a model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import prunery
from prunery.train.recipes.registry import declared
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.graph.model_file import read_model
from prunery_runtime.images.preprocess import PIXELS
from tests.helpers import blobs
from tests.importers.onnx.files import with_metadata, write

RUN = {"sparsity": 0.5, "epochs": 1, "layer_floor": 0, "lr": 1e-4, "seed": 1, "tensorboard": False}


def colour_model(offsets=(100, 120, 140), order=(0, 1, 2), path="model.onnx"):
    """Names the brightest colour, if it gets pixels up to 255 that `offsets` leave above zero."""

    def body(w, x):
        weight = np.eye(3)[list(order), :, None, None] / 9 + w.random(3, 3, 3, 3) / 1e3
        x = w.Conv(w.Transpose(x, perm=[0, 3, 1, 2]), weight, -np.array(offsets, float))
        return w.Softmax(w.MatMul(w.Flatten(w.GlobalAveragePool(w.Relu(x))), np.eye(3) / 10 + 1e-3))

    return write(body, ("n", 8, 8, 3), 13, path)


def test_the_setting_offers_the_scalings_that_there_are():
    assert list(declared("prune")["pixels"].choices) == list(PIXELS)


def test_eval_says_which_scaling_it_assumed_and_follows_one_that_is_given(cli, npz):
    command = f"eval {colour_model()} --dataset {npz} --json"
    guessed = cli(command)
    assert "--pixels 0-255 is assumed" in " ".join(guessed.err.split())
    for flags in ("--pixels 0-255", f"--mean 0 --std {1 / 255}"):
        given = cli(f"{command} {flags}")
        assert json.loads(given.out)["accuracy"] == json.loads(guessed.out)["accuracy"] == 100
        assert "assumed" not in given.err
    assert json.loads(cli(f"{command} --pixels 0-1").out)["accuracy"] < 40


@pytest.mark.parametrize("command", ["eval", "train --out o --arch", "prune --out o --arch"])
@pytest.mark.parametrize("offset", [300, 0], ids=["none fits", "several fit"])
def test_a_scaling_that_is_in_doubt_must_be_given(cli, npz, command, offset):
    printed = cli(f"{command} {colour_model(offsets=[offset] * 3)} --dataset {npz}", 2)
    assert "proves none of them. Give --pixels" in " ".join(printed.err.split())
    assert not printed.out and not Path("o").exists()


@pytest.mark.parametrize("flags", ["", "--pixels 0-255", f"--mean 0 --std {1 / 255}"])
def test_a_file_that_says_blue_first_is_fed_so(cli, npz, flags):
    said = {"BitmapPixelFormat": "Bgr8", "NominalPixelRange": "NominalRange_0_255"}
    path = with_metadata(colour_model(order=(2, 1, 0)), **said)
    assert json.loads(cli(f"eval {path} --dataset {npz} {flags} --json").out)["accuracy"] == 100


def test_a_loaded_file_that_says_blue_first_is_pruned_on_rgb(npz):
    path = with_metadata(colour_model(order=(2, 1, 0)), BitmapPixelFormat="Bgr8")
    result = prunery.prune(prunery.load(path), npz, pixels="0-255", **RUN)
    assert (result.dense_test_accuracy, list(result.classes)) == (100, ["red", "green", "blue"])


def test_pictures_without_labels_need_the_scaling_given(cli):
    Path("photos").mkdir()
    for number, image in enumerate(blobs()["x_test"][:21]):
        Image.fromarray(image).save(f"photos/{number}.png")
    path = colour_model()
    assert "--pixels" in cli(f"predict {path} photos/2.png", 2).err
    refusal = cli(f"prune --arch {path} --dataset photos", 2).err
    assert "--pixels" in refusal and "Warning" not in refusal
    printed = cli(f"predict {path} photos/2.png --pixels 0-255 --classes r,g,b --json")
    assert json.loads(printed.out)[0]["label"] == "b"


def test_a_blue_first_model_is_pruned_and_served_on_rgb(npz):
    path = colour_model(offsets=[0] * 3, order=(2, 1, 0))
    with pytest.warns(PruneryWarning, match="--pixels caffe is assumed"):
        result = prunery.prune(Path(path), npz, **RUN)
    assert result.dense_test_accuracy == result.test_accuracy == 100
    images = blobs()["x_test"][:3]
    assert [p.label for p in prunery.Engine(result.path).predict(images)] == [
        "red",
        "green",
        "blue",
    ]
    normalised = torch.from_numpy(PIXELS["caffe"].normalise(images.transpose(0, 3, 1, 2)))
    torch.testing.assert_close(result.model(normalised), prunery.load(result.path)(normalised))


def test_a_run_is_found_again_when_its_file_has_moved_but_not_when_it_has_changed(npz):
    options = RUN | {"pixels": "0-255", "out": "run"}
    first = prunery.prune(colour_model(), npz, **options)
    assert not Path("run/stages/dense.safetensors").exists() and first.sparsity >= 0.5
    Path("moved").mkdir()
    moved = shutil.move("model.onnx", "moved")
    assert prunery.prune(moved, npz, **options).weights_digest == first.weights_digest
    with pytest.raises(PruneryError, match="weights"):
        prunery.prune(colour_model(offsets=[90] * 3), npz, **options)


def test_our_own_export_comes_back_with_its_classes_and_preprocessing(cli, npz, pruned_run):
    cli(f"export {pruned_run} --out model.onnx")
    scores = [cli(f"eval {each} --dataset {npz} --json") for each in (pruned_run, "model.onnx")]
    assert json.loads(scores[0].out)["by_class"] == json.loads(scores[1].out)["by_class"]
    assert "assumed" not in scores[1].err
    cli(f"quantize model.onnx --dataset {npz} --out small.prunery")
    small, own = read_model("small.prunery"), read_model(pruned_run / "model.prunery")
    assert (small.classes, small.preprocess) == (own.classes, own.preprocess)
    assert "the model itself" in cli("export model.onnx --out model.onnx", 2).err
    cli(f"export model.onnx --quantize int8 --dataset {npz} --out int8.onnx")
    assert "quantised already" in " ".join(cli(f"eval int8.onnx --dataset {npz}", 2).err.split())


def test_bench_takes_the_file_and_keeps_its_name(cli):
    printed = cli(f"bench {colour_model()} --seconds 1 --no-int8 --json")
    assert json.loads(printed.out)["dense"] == "model.onnx"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prune --arch absent.onnx", "no ONNX file"),
        ("prune --arch model.onnx --pretrained", "its own layers"),
        ("prune --arch model.onnx --image-size 16", "takes images of 8x8"),
        ("prune --arch model.onnx --pixels 0-1 --mean 0 --std 1", "not both"),
        ("prune --weights model.onnx", "Give it as --arch"),
        ("prune --pixels 0-255", "for ONNX files"),
        ("eval model.prunery --pixels 0-255", "for ONNX files"),
    ],
)
def test_flags_that_do_not_fit_are_refused(cli, npz, words, message):
    colour_model()
    assert message in " ".join(cli(f"{words} --dataset {npz}", 2).err.split())
