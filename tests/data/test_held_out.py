"""An image's side depends on that image alone, and on what a model has had of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import datasets, transforms

from prunery import PruneryError
from prunery.data.dataset import open_parts, prepare
from prunery.data.held_out import three_splits
from prunery.data.history import History
from prunery.data.opening import open_source
from prunery.data.selection import Source, image_hash
from prunery.data.split import Split
from tests.helpers import blobs


def numbered(numbers, classes=3):
    """Each number stands for a photo, and decides its class."""
    hashes = [image_hash(str(n).encode()) for n in numbers]
    return Split.whole(torch.tensor(numbers), [n % classes for n in numbers], hashes=hashes)


def drawn(numbers, classes=3, test=None, **options):
    test = test and numbered(test, classes)
    source = Source(numbered(numbers, classes), None, test, (), (1, 1, 1))
    return three_splits(source, **options)


def photos(splits):
    return [set(split.source[split.rows].tolist()) for split in splits]


def marks_of(data):
    return [{s.hashes[row] for row in s.rows.tolist()} for s in (data.train, data.val, data.test)]


@given(st.integers(0, 10_000), st.integers(1, 300), st.integers(2, 9), st.randoms())
def test_other_photos_classes_and_order_change_no_side(first, change, classes, random):
    before, after = [*range(first, first + 600)], [*range(first + change, first + 2 * change + 600)]
    random.shuffle(after)
    for was, now in zip(photos(drawn(before)), photos(drawn(after, classes)), strict=True):
        assert was & {*after} == now & {*before}


def test_the_parts_are_a_tenth_and_a_tenth_of_the_rest():
    _, val, test = drawn(range(20_000))
    assert len(test) == pytest.approx(2000, abs=4 * 42) and len(val) == pytest.approx(1800, abs=162)


@given(st.integers(0, 10_000), st.integers(2, 5), st.integers(3, 20), st.integers(1, 3))
def test_a_small_dataset_trains_every_class_and_has_every_part(first, classes, each, copies):
    numbers = [*range(first, first + classes * each)] * copies
    splits = drawn(numbers, classes)
    assert all(splits) and len(splits.train.labels.unique()) == classes
    assert sum(map(len, splits)) == len(numbers) == copies * sum(map(len, photos(splits)))


@given(
    st.lists(st.sets(st.integers(0, 40), min_size=6), min_size=2, max_size=5),
    st.lists(st.tuples(st.sampled_from([0, 1000]), st.integers(2, 12)), min_size=5, max_size=5),
)
def test_no_later_run_holds_out_what_an_earlier_one_trained_on(folders, options):
    history, trained = History(), set()
    for numbers, (wanted, classes) in zip(folders, options, strict=False):
        splits = drawn(sorted(numbers), classes, val_wanted=wanted, history=history)
        train, val, test = photos(splits)
        assert not (val | test) & trained and not val & test
        history, trained = history.after(splits), trained | train


@given(st.integers(0, 10_000), st.integers(6, 300), st.sampled_from([0, 1000]), st.booleans())
def test_a_runs_own_history_gives_its_split_again(first, count, wanted, has_test):
    numbers, test = range(first, first + count), range(-9, 0) if has_test else None
    splits = drawn(numbers, test=test, val_wanted=wanted)
    assert photos(drawn(numbers, test=test, history=History().after(splits))) == photos(splits)


@pytest.mark.parametrize(("images", "held_out"), [(2000, 400), (8000, 1000)])
def test_a_larger_validation_split_holds_the_usual_one(images, held_out):
    usual, larger = (photos(drawn(range(images), test=[-1], val_wanted=n)) for n in (0, 1000))
    assert larger[1] > usual[1] and len(larger[1]) == held_out


def test_cifar_keeps_the_protocols_split_whatever_it_is_called():
    train, val, _ = drawn(range(50_000), 10, test=range(50_000, 60_000))
    assert (len(train), len(val)) == (45_000, 5000)
    assert val.rows.tolist() == sorted(np.random.RandomState(0).permutation(50_000)[:5000])


def test_photos_moved_into_the_test_split_are_left_out_and_named():
    history, notes = History().after(first := drawn(range(100))), []
    moved = sorted(photos(first)[0])[:20]
    rest = sorted({*range(100)} - {*moved})
    test = photos(drawn(rest, test=[*moved, 500, 501], history=history, notes=notes))[2]
    assert test == {500, 501} and "20 of 22 images" in notes[0]


def test_a_model_that_had_every_training_image_validates_on_half_of_the_test():
    first = drawn(range(100), test=range(100, 140), val_from_test=True)
    later = drawn(range(100), test=range(100, 140), history=History().after(first))
    assert photos(later) == photos(first)


def test_a_test_split_can_serve_as_a_dataset_of_its_own():
    history = History().after(drawn(range(100), test=range(100, 200)))
    assert photos(drawn(range(100, 200), history=history)) == photos(drawn(range(100, 200)))


@pytest.fixture
def folder():
    for number, image in enumerate(blobs(150)["x_train"]):
        Path("d", "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"d/{'abc'[number % 3]}/{number}.png")
    return marks_of(prepare(open_source("d", None, None)))


def test_a_file_keeps_its_side_under_any_name_class_size_or_reader(folder):
    Path("e/x").mkdir(parents=True)
    rows = ["image,label"]
    for number, file in enumerate(sorted(Path("d").rglob("*.png"), reverse=True)):
        shutil.copy(file, f"e/x/photo{number}.png")
        rows.append(f"x/photo{number}.png,{number % 4}")
    Path("e/labels.csv").write_text("\n".join(rows))
    augmented = datasets.ImageFolder("d", transforms.RandomCrop(6))
    for source in (
        open_source("e", 1, (5, 7)),
        open_source("e/x", None, None, needs_labels=False),
        open_parts({"train": Subset(augmented, range(149, -1, -1))}, None, None, None),
    ):
        assert marks_of(prepare(source)) == folder
    assert marks_of(prepare(open_source("d", None, None), subset=9))[1:] == folder[1:]


def test_a_file_that_was_edited_in_place_keeps_the_side_that_a_run_gave_it(folder):
    def names(splits):
        return [{Path(split.name(n)).stem for n in range(len(split))} for split in splits]

    first = three_splits(open_source("d", None, None))
    for file in [*Path("d").rglob("*.png")]:
        Image.open(file).resize((6, 6)).save(file.with_suffix(".jpg"))
        file.unlink()
    edited = open_source("d", None, None)
    assert names(three_splits(edited, history=History().after(first))) == names(first)
    assert names(three_splits(edited)) != names(first)


def test_rows_of_arrays_and_tensors_keep_their_sides():
    x, y = blobs()["x_train"], blobs()["y_train"]

    def as_npz(rows):
        np.savez("d.npz", x=x[rows], y=y[rows])
        return open_source("d.npz", None, (4, 4))

    def as_tensors(rows):
        tensors = TensorDataset(torch.tensor(x).permute(0, 3, 1, 2) / 255, torch.tensor(y))
        return open_parts({"train": Subset(tensors, rows)}, None, None, None)

    for form in (as_npz, as_tensors):
        few, more = (marks_of(prepare(form([*rows]))) for rows in (range(140), range(179, -1, -1)))
        assert all(was < now for was, now in zip(few, more, strict=True))


def test_a_dataset_of_random_pixels_is_drawn_by_position_and_vouches_for_nothing():
    class Noise(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, row):
            return torch.rand(3, 4, 4), row % 2

    first, again = (three_splits(open_parts({"train": Noise()}, None, None, None)) for _ in "12")
    assert torch.equal(first.test.rows, again.test.rows) and len(first.test) == 4
    assert not History().after(first).complete


def test_copies_of_two_pictures_cannot_be_split():
    source = Source(numbered([0, 1] * 20), None, None, ("a", "b"), (1, 1, 1))
    with pytest.raises(PruneryError, match="too few different images"):
        prepare(source)
