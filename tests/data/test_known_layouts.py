"""Labels and splits in the forms that well-known datasets come in."""

from pathlib import Path

import pytest
from PIL import Image

from prunery import PruneryError, PruneryWarning
from prunery.data.opening import open_source


def opened(*files, classes=()):
    for file in files:
        Path("d", file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(Path("d", file))
    return open_source("d", 3, None, classes=classes, needs_labels=False)


def test_kaggles_file_names_are_labels():
    with pytest.warns(PruneryWarning, match="first words|test1"):
        source = opened("train/dog.0.jpg", "train/cat.0.jpg", "train/cat.1.jpg", "test1/1.jpg")
    assert source.classes == ("cat", "dog") and source.test is None
    assert source.train.labels.tolist() == [0, 0, 1]


def test_names_without_the_dot_are_labels_only_when_asked():
    with pytest.warns(PruneryWarning, match="begin with DSC, IMG"):
        assert opened("IMG_1.jpg", "IMG_2.jpg", "DSC_1.jpg").unlabelled
    assert opened(classes=("IMG", "DSC")).classes == ("DSC", "IMG")


def names(split):
    return [split.name(n) for n in range(len(split))]


def test_splits_may_lie_within_the_classes():
    source = opened(*(f"{name}/{part}/0.png" for name in "ab" for part in ("train", "test")))
    assert names(source.test) == ["a/test/0.png", "b/test/0.png"] and len(source.train) == 2


def test_lists_of_names_give_the_splits_or_are_named():
    Path("d/meta").mkdir(parents=True)
    Path("d/meta/train.txt").write_text("a/0\nb/0\nb/1\n")
    Path("d/meta/test.txt").write_text("images/a/1.png\r\n")
    source = opened(*(f"images/{name}/{n}.png" for name in "ab" for n in range(2)))
    assert names(source.test) == ["images/a/1.png"] and len(source.train) == 3
    Path("d/meta/test.txt").write_text("a/0\n")
    with pytest.warns(PruneryWarning, match="Not read.*test.txt"):
        assert len(opened().train) == 4
    Path("d/meta/test.txt").write_bytes(b"a/caf\xe9\n")
    with pytest.raises(PruneryError, match=r"test\.txt is not UTF-8"):
        opened()


def test_metadata_in_json_lines_is_a_table():
    Path("d").mkdir()
    lines = '{"file_name": "0.png", "label": "dog"}', '{"label": "cat", "file_name": "1.png"}'
    Path("d/metadata.jsonl").write_text("\n".join(lines))
    source = opened("0.png", "1.png")
    assert (source.classes, names(source.train)) == (("cat", "dog"), ["1.png", "0.png"])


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
    assert names(source.train) == ["a/images/0.png", "b/images/0.png"]
