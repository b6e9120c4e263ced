import pickle
import urllib.error
from pathlib import Path

import filelock
import numpy as np
import pytest
import scipy.io
import torch
from torchvision import datasets

from prunery import PruneryError, PruneryWarning
from prunery.data.dataset import prepare
from prunery.data.opening import open_source
from prunery.data.split import Split
from tests.helpers import blobs


def load(**arrays):
    np.savez("d.npz", **arrays)
    return prepare(open_source("d.npz", None, None))


def changed(arrays, axis, change):
    return {
        name: change(value) if name.startswith(axis) else value for name, value in arrays.items()
    }


@pytest.mark.parametrize(
    ("axis", "change"),
    [
        ("y", lambda y: y[:, None]),
        ("y", lambda y: y.astype(np.float32)),
        ("x", lambda x: x.transpose(0, 3, 1, 2)),
        ("x", lambda x: x.astype(np.float64)),
        ("x", lambda x: x.astype(np.float32) / 255),
        ("y", lambda y: np.eye(3)[y]),
        ("y", lambda y: blobs()["classes"][y]),
        ("x", np.asfortranarray),
        ("classes", lambda names: names.astype(bytes)),
    ],
)
def test_an_npz_as_people_save_it(axis, change):
    assert load(**changed(blobs(), axis, change)).digest == load(**blobs()).digest


@pytest.mark.parametrize(
    "names",
    [
        "X_train Y_train X_test Y_test classes",
        "train_images train_labels test_images test_labels class_names",
        "trainX trainY validX validY label_names",
    ],
)
def test_arrays_by_their_usual_names(names):
    plain = blobs()
    values = [plain[name] for name in ("x_train", "y_train", "x_test", "y_test", "classes")]
    if "valid" in names:
        plain |= {"x_val": plain["x_test"], "y_val": plain["y_test"]}
        names, values = f"{names} testX testY", values + values[2:4]
    assert load(**dict(zip(names.split(), values, strict=True))).digest == load(**plain).digest


def test_one_pair_of_arrays_is_split_and_the_rest_is_named():
    x, y = blobs()["x_train"], blobs()["y_train"]
    with pytest.warns(PruneryWarning, match="not read: ages"):
        data = load(images=x, labels=np.array(["c", "a", "b"])[y], ages=y)
    assert data.classes == ("a", "b", "c") and data.test_from_train
    assert data.test.labels.tolist() == ((y[data.test.rows] + 2) % 3).tolist()
    with pytest.raises(PruneryError, match="fine_labels and coarse_labels"):
        load(images=x, fine_labels=y, coarse_labels=y)


def test_grey_with_or_without_a_channel_axis():
    forms = [lambda x: x[..., 0], lambda x: x[..., :1], lambda x: x[:, None, ..., 0]]
    assert len({load(**changed(blobs(), "x", form)).digest for form in forms}) == 1


@pytest.mark.parametrize(
    ("axis", "change", "message"),
    [
        ("x", lambda x: x / 255 - 0.5, "uint8"),
        ("x", lambda x: x[:, :3], "channel axis is unclear"),
        ("x", lambda x: x.reshape(len(x), -1), "NHWC"),
        ("x_test", lambda x: x[:, :5], "x_test"),
        ("y", lambda y: 1 - np.eye(3)[y], "one class for each"),
        ("y", lambda y: y.astype(str), "`classes` lacks"),
        ("y", lambda y: np.array(["red", "green", "nan"])[y], "Row 2 of y_test has 'nan'"),
        ("y", lambda y: y - 1, "start at 0"),
        ("y", lambda y: y + 1, "`classes` has 3"),
        ("y", lambda y: y.astype(object), "Python objects"),
        ("classes", lambda _: np.array([b"caf\xe9", b"a", b"b"]), "not UTF-8"),
    ],
)
def test_a_malformed_npz_names_the_cause(axis, change, message):
    with pytest.raises(PruneryError, match=message):
        load(**changed(blobs(), axis, change))


def test_validation_is_drawn_from_the_training_images_whatever_the_seed():
    data = load(**blobs())
    torch.manual_seed(99)
    assert sorted(data.train.rows.tolist() + data.val.rows.tolist()) == list(range(180))
    assert torch.equal(load(**blobs()).val.rows, data.val.rows)


def write_named(name, root, images, labels):
    if name.startswith("cifar"):
        kind = getattr(datasets, name.upper())
        (root / kind.base_folder).mkdir()
        files = {
            file: {"data": images.reshape(4, -1), "labels": labels}
            for file, _ in kind.train_list + kind.test_list
        }
        for file, content in (
            files | {kind.meta["filename"]: {kind.meta["key"]: list("abcd")}}
        ).items():
            (root / kind.base_folder / file).write_bytes(pickle.dumps(content))
        return
    (root / "stl10_binary").mkdir()
    for part in ("train", "test"):
        scipy.io.savemat(
            root / f"{part}_32x32.mat",
            {"X": images.transpose(2, 3, 1, 0), "y": [[n or 10] for n in labels]},
        )
        (root / "stl10_binary" / f"{part}_X.bin").write_bytes(
            images.transpose(0, 1, 3, 2).tobytes()
        )
        (root / "stl10_binary" / f"{part}_y.bin").write_bytes(bytes(n + 1 for n in labels))


@pytest.mark.parametrize(
    ("name", "side"), [("cifar10", 32), ("cifar100", 32), ("svhn", 32), ("stl10", 96)]
)
def test_named_datasets_in_their_own_formats(name, side, tmp_path, monkeypatch):
    def offline(*_):
        raise urllib.error.URLError("no network")

    def while_others_wait(_):
        (lock,) = tmp_path.rglob(f"{name}.lock")
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(lock).acquire(timeout=0)

    kind = getattr(datasets, name.upper())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(kind, "download", offline)
    with pytest.raises(PruneryError, match=rf"Put .*\.(gz|mat) in {tmp_path}/data"):
        open_source(name, None, None)
    Path("data").mkdir()
    images = np.random.default_rng(0).integers(0, 256, (4, 3, side, side), np.uint8)
    write_named(name, tmp_path / "data", images, [0, 3, 1, 2])
    monkeypatch.setattr(kind, "download", while_others_wait)
    monkeypatch.setattr(kind, "_check_integrity", lambda _: True)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    pixels, labels = next(Split.of(open_source(name, None, None).test).batches())
    assert np.array_equal(pixels, images)
    assert labels.tolist() == [0, 3, 1, 2]
