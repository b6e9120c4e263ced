import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from prunery import PruneryError
from prunery.data.dataset import prepare
from prunery.data.opening import open_source
from prunery.data.split import Split
from prunery_runtime.images.decode import decode
from tests.helpers import TINY, result_of, write_folder


def load(root, **options):
    return prepare(open_source(root, None, None), **options)


def test_clutter_is_neither_a_class_nor_an_image():
    clean, root = (
        load(write_folder("clean")),
        write_folder("cluttered", (("Train", "train"), ("TEST", "test"))),
    )
    for junk in (
        ".ipynb_checkpoints/a.png",
        "__MACOSX/x/._a.jpg",
        "red/._a.jpg",
        "red/.DS_Store",
        "red/notes.txt",
        "a.txt",
    ):
        for path in (root / "Train" / junk, root / junk.removeprefix("red/")):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("junk")
    assert load(root).digest == clean.digest


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION"])
def test_a_validation_folder_is_used(name):
    alone = load(write_folder("d", (("train", "train"), (name, "test"))))
    assert (len(alone.train) + len(alone.val), len(alone.test)) == (60, 15)
    beside_test = load(write_folder("d", (("test", "train"),)))
    assert (len(beside_test.train), len(beside_test.val), len(beside_test.test)) == (60, 15, 60)


def test_class_folders_alone_split_reproducibly_even_with_a_class_called_train():
    root = write_folder("d", (("", "train"),), classes=["car", "train", "test"])
    data = load(root)
    names = [
        split.name(n) for split in (data.train, data.val, data.test) for n in range(len(split))
    ]
    assert data.classes == ("car", "test", "train")
    assert len(set(names)) == len(names) == 60
    assert load(shutil.copytree(root, "moved")).digest == data.digest


def test_labels_go_by_name(cli, pruned_run):
    root = write_folder("d")
    shutil.rmtree(root / "test" / "blue")
    scores = json.loads(cli(f"eval {pruned_run} --dataset d --json").out)
    assert [(row["name"], row["images"]) for row in scores["by_class"]] == [
        ("red", 5),
        ("green", 5),
        ("blue", 0),
    ]
    assert scores["accuracy"] == 100
    assert "absent" in cli(f"eval {pruned_run} --dataset d").out
    shutil.copytree(root / "test" / "red", root / "test" / "gren")
    with pytest.raises(PruneryError, match=r"lacks: gren\. Did you mean green"):
        load(root)


def test_a_wrong_class_order_is_flagged_and_the_right_one_can_be_given(cli, dense_weights):
    write_folder("d", classes=["2", "10", "11"])
    command = f"prune {TINY} --dataset d --weights {dense_weights} --epochs 1 --sparsity 0.3"
    warned = " ".join(cli(f"{command} --classes 10,11,2 --out wrong").err.split())
    assert "no better than chance" in warned and "too few to be sure" in warned
    assert "chance" not in cli(f"{command} --classes 2,10,11 --out right").err
    assert result_of("right")["dense_test_accuracy"] == 100


@pytest.mark.parametrize("length", [0, 90])
def test_a_truncated_image_is_named_before_training(cli, length):
    bad = write_folder("d") / "train" / "red" / "0.png"
    bad.write_bytes(bad.read_bytes()[:length])
    assert "red/0.png" in cli(f"train {TINY} --dataset d --out o", 2).err
    assert not Path("o").exists()


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "PNG"), ("P", "png"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "tiff"), ("I;16", "png")],
)
def test_every_mode_gives_the_rgb_picture(mode, suffix):
    grey = np.arange(0, 256, 51, dtype=np.uint8).repeat(4).reshape(4, 6)
    picture = Image.fromarray(grey).convert("RGB")
    (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if mode == "I;16"
        else picture.convert(mode, dither=0)
    ).save(f"a.{suffix}")
    assert np.array_equal(decode(f"a.{suffix}"), picture)


def test_a_photo_turned_by_its_exif_tag_is_upright_everywhere():
    upright = Image.fromarray(np.linspace(0, 255, 128).astype(np.uint8).reshape(8, 16)).convert(
        "RGB"
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a", "b"):
        Path("d", name).mkdir(parents=True)
        upright.rotate(90, expand=True).save(f"d/{name}/1.JPG", exif=exif, quality=98)
    trained_on = next(Split.of(open_source("d", None, None).train).batches())[0][0].permute(1, 2, 0)
    for seen in (trained_on, decode("d/a/1.JPG"), decode(Image.open("d/a/1.JPG"))):
        np.testing.assert_allclose(
            np.array(seen.tolist() if torch.is_tensor(seen) else seen, int), upright, atol=6
        )


def test_an_image_past_the_limit_is_refused_from_its_header():
    Path("huge.pgm").write_bytes(b"P5 12000 12000 255 ")
    with pytest.raises(PruneryError, match="120,000,000 pixels"):
        decode("huge.pgm")


def test_streaming_trains_to_the_same_bits(cli):
    root = write_folder("d")
    Image.new("RGB", (40, 13), "red").save(root / "train" / "red" / "wide.jpg")
    for limit in (0, 512):
        cli(
            f"train {TINY} --dataset d --image-size 8 --epochs 2 --augment "
            f"--memory-limit {limit} --out {limit}"
        )
    assert callable(load(root, memory_limit=0).train.source)
    assert result_of("0")["weights_digest"] == result_of("512")["weights_digest"]


def test_imagenet_is_a_folder_in_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(PruneryError, match="data/imagenet"):
        open_source("imagenet", None, None)
    write_folder("data/imagenet", (("train", "train"), ("val", "test")))
    assert open_source("imagenet", None, None).test.images(slice(None)).shape == (15, 3, 224, 224)
