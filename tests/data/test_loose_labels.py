"""Labels in file names and annotation files, and masks beside the pictures."""

from pathlib import Path

import pytest
from PIL import Image

from prunery import PruneryWarning
from prunery.data.dataset import open_source


def opened(*files):
    for file in files:
        Path("d", file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(Path("d", file))
    return open_source("d", 3, None, needs_labels=False)


def test_kaggles_file_names_are_labels():
    with pytest.warns(PruneryWarning, match="first words|test1"):
        source = opened("train/dog.0.jpg", "train/cat.0.jpg", "train/cat.1.jpg", "test1/1.jpg")
    assert source.classes == ("cat", "dog") and source.test is None
    assert source.train.labels.tolist() == [0, 0, 1]


def test_cameras_file_names_are_not():
    assert opened("IMG_1.jpg", "IMG_2.jpg", "DSC_1.jpg", "2024.01.02.jpg").unlabelled


def test_tiny_imagenets_annotations_label_its_validation_images():
    Path("d/val").mkdir(parents=True)
    Path("d/val/val_annotations.txt").write_text("0.png\tn2\t0\t0\n1.png\tn1\t3\t4\n")
    train = (f"train/{name}/images/0.png" for name in ("n1", "n2"))
    source = opened(*train, "val/images/0.png", "val/images/1.png")
    labels = {Path(source.test.name(n)).name: int(source.test.labels[n]) for n in range(2)}
    assert labels == {"0.png": 1, "1.png": 0}


def test_masks_are_not_trained_on():
    with pytest.warns(PruneryWarning, match="hold masks"):
        source = opened(*(f"{c}/{kind}/0.png" for c in ("a", "b") for kind in ("images", "masks")))
    assert [source.train.name(n) for n in range(len(source.train))] == [
        "a/images/0.png",
        "b/images/0.png",
    ]
