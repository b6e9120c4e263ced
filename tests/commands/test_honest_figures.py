import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision import datasets, transforms

import prunery
from prunery.commands.inputs.gather import Given, gather_inputs
from prunery.commands.inputs.likelier_order import likelier_order
from prunery.data.dataset import open_parts, prepare
from prunery.importers.models.weights import read_state
from prunery.runs.folder import RunFolder
from prunery.runs.report.run_page import write_run_page
from prunery.train.recipes.registry import settings_for
from tests.helpers import TINY, blobs, result_of, write_folder

QUICK = {"batch_size": 16, "seed": 1, "tensorboard": False, "epochs": 1, "sparsity": 0.3}


def wide_photos():
    for file in write_folder("d").rglob("*.png"):
        Image.open(file).resize((31, 14)).save(file)
    return "d/train"


def steps(*first):
    return transforms.Compose([*first, transforms.ToTensor()])


@pytest.mark.parametrize(
    "transform",
    [
        steps(transforms.Resize((8, 8))),
        steps(transforms.Resize(10), transforms.CenterCrop(8)),
        steps(lambda picture: picture.resize((8, 8))),
        transforms._presets.ImageClassification(crop_size=8, resize_size=9),
    ],
)
def test_a_datasets_resizing_is_recorded(transform):
    photos = datasets.ImageFolder(wide_photos(), transform)
    data = prepare(open_parts({"train": Subset(photos, range(59, 9, -1))}, 3, None, None))
    fitted = data.preprocess.fit(photos.samples[0][0], data.shape)
    np.testing.assert_allclose(data.preprocess.normalise(fitted), photos[0][0], atol=1e-5)


def test_the_file_serves_a_squashing_dataset_as_it_was_scored():
    photos = datasets.ImageFolder(wide_photos(), steps(transforms.Resize((8, 8))))
    result = prunery.prune("tests.nets:tiny", photos, **QUICK)
    (answer,) = prunery.Engine(result.path).predict(photos.samples[0][0])
    logits = result.model(photos[0][0][None]).detach() / result.confidence["temperature"]
    expected = float(logits.softmax(1).max())
    assert answer.probability == pytest.approx(expected, abs=1e-5)
    assert result.picture_check["differing"] == 0


def test_a_pipeline_that_predict_cannot_repeat_is_flagged():
    as_bgr = transforms.Compose([transforms.ToTensor(), lambda image: image.flip(0)])
    photos = datasets.ImageFolder(write_folder("d") / "train", as_bgr)
    with pytest.warns(prunery.PruneryWarning, match="blue first.*flip"):
        result = prunery.prune("tests.nets:tiny", photos, dense_epochs=10, **QUICK)
    assert result.test_accuracy > result.picture_check["served_right"] / 6 * 100
    assert result.verdict["level"] == "bad"


def test_a_test_dataset_that_lacks_a_class_is_matched_by_name():
    root = write_folder("d")
    (root / "test" / "blue").rename("away")
    parts = {part: datasets.ImageFolder(root / part) for part in ("train", "test")}
    source = open_parts(parts, 3, None, None)
    assert {source.classes[n] for n in source.test.labels} == {"green", "red"}


@pytest.mark.parametrize(
    "beside",
    [
        {"classes": ["red", "green", "blue"]},
        {"idx_to_class": {2: "blue", 0: "red", 1: "green"}},
        {"classes": ["blue", "green", "red"], "class_to_idx": {"blue": 2, "green": 1, "red": 0}},
    ],
)
def test_a_checkpoints_own_class_order_is_used(beside, dense_weights):
    given = {"arch": "tests.nets:tiny", "dataset": str(write_folder("d")), "weights": "c.pth"}
    state, settings = read_state(dense_weights), settings_for("prune", given | {"seed": 1})
    torch.save({"state_dict": state} | beside, "c.pth")
    data = gather_inputs(settings, Given()).data
    assert (data.classes, data.notes) == (("red", "green", "blue"), ())
    torch.save({"state_dict": state, "classes": ["ant", "bee", "cat"]}, "c.pth")
    with pytest.raises(prunery.PruneryError, match=r"ant, bee, cat.*--classes"):
        gather_inputs(settings, Given())


def test_the_order_of_a_models_outputs_is_found_from_its_answers(dense_weights):
    given = {"arch": "tests.nets:tiny", "dataset": str(write_folder("d")), "seed": 1}
    given["weights"] = str(dense_weights)
    with pytest.warns(prunery.PruneryWarning, match="0 is 'red', 2 is 'blue'. That order is used"):
        data = gather_inputs(settings_for("prune", given), Given()).data
    assert data.classes == ("red", "green", "blue")
    assert data.classes[data.test.labels[0]] in data.test.name(0)
    with pytest.warns(prunery.PruneryWarning, match="The stated order is kept"):
        stated = settings_for("prune", given | {"classes": "green,red,blue"})
        assert gather_inputs(stated, Given()).data.classes == ("green", "red", "blue")


@pytest.mark.parametrize("count", [2, 5, 100])
def test_mistakes_and_guesses_suggest_no_other_order(count):
    random = np.random.default_rng(0)
    for skill in np.linspace(0, 1, 50):
        labels, guesses = random.integers(0, count, (2, 256))
        found = np.where(random.random(256) < skill, labels, guesses)
        assert likelier_order(labels, found, count) is None


def test_copies_and_a_test_split_of_one_class_are_flagged(cli, dense_weights):
    arrays = blobs()
    images = np.concatenate([arrays["x_train"][:30:3], arrays["x_test"][::3]])
    given = {"x_val": arrays["x_test"][1::3], "y_val": arrays["y_test"][1::3]}
    np.savez("d.npz", **arrays | given | {"x_test": images, "y_test": np.zeros(31, int)})
    said = cli(
        f"prune {TINY} --dataset d.npz --weights {dense_weights} --epochs 1 --sparsity 0.1 --out o"
    ).out
    assert "10 of 31 test images are copies of training images" in said
    assert "Every test image is of the class red" in said
    assert "chance" not in said
    assert result_of("o")["verdict"]["level"] == "caution"


def test_a_filters_run_counts_the_weights_that_it_delivers(cli, npz, dense_weights):
    cli(
        f"prune {TINY} --dataset {npz} --recipe filters --keep 0.5 "
        f"--weights {dense_weights} --epochs 1 --out o"
    )
    weights = [each for each in prunery.load("o").parameters() if each.ndim > 1]
    assert result_of("o")["nonzero_weights"] == sum(map(torch.numel, weights)) == 264


def test_wrong_both_times_counts_unchanged_answers_too(pruned_run):
    result = RunFolder(pruned_run).read_result()
    for row in result.by_class:
        row |= {"images": 20, "correct": 12, "dense_correct": 13, "lost": 3, "gained": 2}
    write_run_page(RunFolder(pruned_run), result, Path("page.html"))
    assert re.search(r"Wrong both times: (\d+)", Path("page.html").read_text())[1] == "15"
