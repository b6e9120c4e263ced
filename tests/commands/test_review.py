import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import prunery
from prunery.cli.main import main
from prunery.commands.run import review
from prunery.commands.run.doubtful_labels import doubtful_labels, left_out_scores
from prunery.commands.run.duplicates import duplicate_groups, sketches
from prunery.importers.models.surgery import logits_and_features
from tests.helpers import TINY, result_of

COLOURS = {"red": (170, 70, 70), "green": (70, 170, 70), "blue": (70, 70, 170)}


def clusters(sizes, noise=0.3):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.randn(len(sizes), 24)[labels] + noise * torch.randn(len(labels), 24), labels


def test_left_out_scores_are_those_of_a_fit_without_the_image():
    features, labels = clusters([9, 4, 6])
    inputs = functional.pad(functional.normalize(features - features.mean(0)), (0, 1), value=1.0)
    inputs, targets = inputs.double().numpy(), np.eye(3)[labels]
    weights = (19 / 3 / np.array([9, 4, 6]))[labels, None] ** 0.5
    for left, scores in enumerate(left_out_scores(features, labels)):
        rows, wanted = (np.delete(weights * each, left, 0) for each in (inputs, targets))
        head = np.linalg.lstsq(np.vstack([rows, np.eye(25)]), np.pad(wanted, ((0, 25), (0, 0))))[0]
        assert scores.numpy() == pytest.approx(inputs[left] @ head, abs=1e-4)


@pytest.mark.parametrize("sizes", [[200, 200], [380, 20], [12] * 30])
def test_flipped_labels_come_first_with_their_true_class(sizes):
    features, truth = clusters(sizes)
    labels, flipped = truth.clone(), [3, 205, 350]
    assert doubtful_labels(features, labels) == []
    labels[flipped] = (labels[flipped] + 1) % len(sizes)
    assert sorted(doubtful_labels(features, labels)[:3]) == [(n, truth[n]) for n in flipped]


def test_no_label_is_doubted_without_grounds():
    assert doubtful_labels(*clusters([150, 150], noise=100)) is None
    assert doubtful_labels(*clusters([50, 4])) is None
    assert doubtful_labels(*clusters([50, 1, 50])) == []
    assert doubtful_labels(torch.zeros(40, 8), torch.arange(40) % 2) is None


def test_copies_are_found_by_hash_or_by_looks_but_a_fixed_cameras_shots_are_not():
    images = torch.rand(30, 3, 12, 12)
    images[7] = images[2] + 0.005 * torch.randn(3, 12, 12)
    hashes = [*range(40), 7, 35]
    groups = duplicate_groups(hashes, torch.arange(30), sketches(images))
    assert groups == [[2, 7, 40], [35, 41]]
    shots = images[0] + 0.005 * torch.randn(30, 3, 12, 12)
    assert duplicate_groups(range(30), torch.arange(30), sketches(shots)) == []


@pytest.mark.parametrize("count", [2, 1000])
def test_confused_pairs_are_the_confusion_matrix_folded(count):
    labels, found = np.random.default_rng(0).integers(count, size=(2, 3000))
    matrix = np.zeros((count, count), int)
    np.add.at(matrix, (labels, found), labels != found)
    pairs = review.confusions([*map(str, range(count))], labels.tolist(), found.tolist())
    for pair in pairs:
        one, other = map(int, pair["classes"])
        assert pair["mistakes"] == [matrix[one, other], matrix[other, one]]
    totals = [sum(pair["mistakes"]) for pair in pairs]
    assert totals == sorted(totals, reverse=True) and sum(totals) == matrix.sum()


def test_features_are_read_from_a_layer_that_is_called_by_keyword():
    class Net(nn.Sequential):
        def forward(self, images):
            return self[0](input=images)

    images = torch.rand(2, 4)
    assert logits_and_features(Net(nn.Linear(4, 3)), images)[1] is images


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """The photos and their run, in a folder whose name must not get into the page."""
    root = tmp_path_factory.mktemp("alice's sécret folder") / "hid den"
    photos, random = root / "photos", np.random.default_rng(0)
    for part, count in ("train", 40), ("val", 4), ("test", 6):
        for name, colour in COLOURS.items():
            (photos / part / name).mkdir(parents=True)
            for number in range(count):
                blots = (colour + random.normal(0, 30, (4, 4, 3))).clip(0, 255).astype(np.uint8)
                Image.fromarray(blots).resize((32, 32)).save(photos / part / name / f"{number}.png")
    (photos / "train/red/0.png").rename(photos / "train/blue/<i>red.png")
    (photos / "test/red/0.png").rename(photos / "test/green/red.png")
    (photos / "test/blue/0.png").rename(photos / "test/green/blue.png")
    shutil.copy(photos / "train/green/1.png", photos / "train/red/copy.png")
    Image.open(photos / "train/blue/2.png").resize((48, 48)).save(photos / "test/blue/larger.png")
    words = [*f"train {TINY} --image-size 8 --epochs 6".split(), "--dataset", str(photos)]
    assert main([*words, "--out", str(root / "run")]) == 0
    return photos, root / "run", words


def test_the_lists_name_the_planted_faults(flawed):
    photos, run, _ = flawed
    found, engine = json.loads((run / "review.json").read_text()), prunery.Engine(run)
    files = sorted(photos.glob("test/*/*"))
    wrong = [
        (-each.probability, str(file.relative_to(photos)), each.label)
        for file, each in zip(files, engine.predict(files), strict=True)
        if each.label != file.parent.name
    ]
    assert len(wrong) >= 2
    assert [(-m["probability"], m["image"], m["answer"]) for m in found["mistakes"]] == [
        (pytest.approx(chance, abs=1e-3), name, answer) for chance, name, answer in sorted(wrong)
    ]
    suspects = {each["image"]: each for each in found["suspects"]}
    assert suspects.keys() == {"train/blue/<i>red.png", "train/red/copy.png"}
    suspect = suspects["train/blue/<i>red.png"]
    assert (suspect["label"], suspect["looks_like"]) == ("blue", "red")
    picture = np.array(Image.open(io.BytesIO(base64.b64decode(suspect["jpeg"]))))
    assert picture.mean((0, 1)) == pytest.approx(COLOURS["red"], abs=25)
    assert [
        (group["identical"], group["labels"], {each["image"] for each in group["photos"]})
        for group in found["duplicates"]
    ] == [
        (True, 2, {"train/green/1.png", "train/red/copy.png"}),
        (False, 1, {"train/blue/2.png", "test/blue/larger.png"}),
    ]


def test_the_page_is_written_again_elsewhere_and_names_no_folder(flawed, cli):
    _, run, _ = flawed
    shutil.copytree(run, "moved")
    assert not cli("report moved").err
    page = Path("moved/report.html").read_text()
    assert page == (run / "report.html").read_text()
    text = re.sub(r"base64,[^\"]*", "", page)
    assert "train/blue/&lt;i&gt;red.png" in text and "under 2 labels" in text
    assert "dataset: …/photos" in text and "prunery eval …/model.prunery" in text
    assert not re.search("alice|cret|hid den|pytest", text)


def test_with_no_time_a_sample_is_read_and_identical_files_are_still_found(
    flawed, cli, monkeypatch
):
    _, run, words = flawed
    shutil.copytree(run, "o", ignore=shutil.ignore_patterns("review.json"))
    monkeypatch.setattr(review, "seconds_to_review", lambda _: -1)
    printed = cli([*words, "--out", "o"])
    assert "review.json. The run is finished again" in printed.err
    assert "(1 under two labels)" in printed.out
    assert "Dense model: the model with nothing removed." in printed.out
    assert result_of("o")["review"]["labels_checked"] == 16
    assert "only 16 of the 121 were" in Path("o/report.html").read_text()
