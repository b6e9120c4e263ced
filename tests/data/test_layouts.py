import os
import shutil
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from prunery import PruneryError
from prunery.data.dataset import prepare
from prunery.data.opening import open_source
from tests.helpers import write_folder

pytestmark = pytest.mark.filterwarnings("ignore::prunery.PruneryWarning")
BOTH = {"train": {"cat": 2, "dog": 2}, "test": {"cat": 2, "dog": 2}}


def fill(*folders, count=2):
    for folder in folders:
        Path("d", folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.new("RGB", (4, 4), number).save(Path("d", folder, f"{number}.png"))


def found(name="d", **options):
    """How many images each class has in each split, and what was said."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        source = open_source(name, None, None, **options)
    counts = {
        part: dict(zip(source.classes, np.bincount(split.labels).tolist(), strict=False))
        for part in ("train", "val", "test")
        if (split := getattr(source, part))
    }
    return counts, " ".join(str(each.message) for each in said)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/pets/train", "archive/pets/test"),
        ("TrainImages", "val2017"),
        ("training_set/training_set", "test_set/test_set"),
        ("train/images", "test/images"),
    ],
)
def test_split_folders_by_their_usual_names(train, test):
    fill(*(f"{split}/{name}" for split in (train, test) for name in ("cat", "dog")))
    assert found() == (BOTH, "")


@pytest.mark.parametrize(
    "extra", ["test", "test/test", "test/unknown", "seg_pred/seg_pred", "more"]
)
def test_images_with_no_labels_are_named_and_left_out(extra):
    fill("train/cat", "train/dog", "valid/cat", "valid/dog", extra)
    counts, said = found()
    assert counts == BOTH
    assert extra.split("/")[0] in said


@pytest.mark.parametrize(
    ("folders", "counts"),
    [
        ("bus car train/diesel train/steam", {"bus": 2, "car": 2, "train": 4}),
        ("car train train/steam", {"car": 2, "train": 4}),
        ("bullet_train/a bullet_train/b car", {"bullet_train": 4, "car": 2}),
        ("bullet_train freight_train", {"bullet_train": 2, "freight_train": 2}),
        ("bullet_train/a freight_train/b", {"bullet_train": 2, "freight_train": 2}),
        ("beaker test_tube train", {"beaker": 2, "test_tube": 2, "train": 2}),
        ("wrapper/cat wrapper/dog", {"cat": 2, "dog": 2}),
    ],
)
def test_classes_that_only_sound_like_splits(folders, counts):
    fill(*folders.split())
    assert found()[0] == {"train": counts}


def test_the_models_classes_settle_an_unclear_folder():
    fill("car", "train/diesel", "train/steam")
    assert "Left out" in found()[1]
    assert found(classes=["car", "train"]) == ({"train": {"car": 2, "train": 4}}, "")


def test_splits_with_no_labels_at_all_are_refused():
    fill("train_images", "test_images")
    with pytest.raises(PruneryError, match="no class folders, and no table"):
        found()


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("cat/here", "."),
        ("cat/up", ".."),
        ("cat/out", "../.."),
        ("cat/other", "../dog"),
        ("best", "cat"),
        ("all", "."),
        ("cat/self", "self"),
        ("cat/00.png", "0.png"),
    ],
)
def test_a_link_counts_nothing_twice(link, target):
    fill("cat", "dog")
    os.symlink(target, Path("d", link))
    counts, said = found()
    assert counts == {"train": BOTH["train"]}
    assert link in said or link in ("all", "cat/self")


def test_a_dataset_made_of_links():
    fill("raw/cat", "raw/dog")
    for part in ("train", "test"):
        Path("d", part).mkdir()
        for name in ("cat", "dog"):
            os.symlink(f"../raw/{name}", f"d/{part}/{name}")
    assert found()[0] == BOTH


def test_runs_inside_the_dataset_change_nothing(pruned_run):
    digest = prepare(open_source(write_folder("d", (("", "train"),)), None, None)).digest
    for place in ("runs/first", "out"):
        shutil.copytree(pruned_run, Path("d", place))
    Path("d/__pycache__").mkdir()
    assert prepare(open_source("d", None, None)).digest == digest
    assert found()[1] == ""


def test_whatever_is_not_used_is_named():
    fill("cat", "dog", "")
    Path("d/fox").mkdir()
    Path("d/cat/scan.dcm").touch()
    said = found()[1]
    assert all(name in said for name in ("0.png", "empty: fox", "cat/scan.dcm"))


def test_two_unicode_forms_are_one_class():
    composed, decomposed = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    fill(composed, decomposed, "tea", count=4)
    assert found()[0] == {"train": {composed: 8, "tea": 4}}
    data = prepare(open_source("d", None, None), classes=("tea", decomposed))
    assert sum(int(split.labels.sum()) for split in (data.train, data.val, data.test)) == 8


def labelled(name):
    source = open_source(name, None, None)
    splits = {part: getattr(source, part) for part in ("train", "val", "test")}
    return {
        (part, Path(split.name(n)).stem): source.classes[label]
        for part, split in splits.items()
        if split
        for n, label in enumerate(split.labels)
    }


PETS = {("train", "0"): "dog", ("train", "1"): "cat", ("train", "2"): "cat"}


@pytest.mark.parametrize("given", ["d", "d/labels.csv"])
@pytest.mark.parametrize(
    "text",
    [
        "image,label\nimages/0.png,dog\nimages/1.png,cat\nimages/2.png,cat\n",
        "\ufeffid;breed\r\n0;dog\r\n1;cat\r\n2;cat\r\n;\r\n",
        "0.png\tdog\n1.png\tcat\n2.png\tcat",
        'My pets\n\nclass, "File"\ndog , C:\\pets\\images\\0.PNG\ncat, 1.png\ncat, 2.png\n',
        ",id,age,label\n0,2,4,cat\n1,0,4,dog\n2,1,5,cat\n",
        "id,cat,dog\n000,0.0,1.0\n001,1.0,0.0\n002,1.0,0.0\n",
        "file,class_id,class_name\n0.png,1,dog\n1.png,0,cat\n2.png,0,cat\n2.png,0,cat\n",
        "file,x,y,species\n0.png,1,5,dog\n1.png,2,5,cat\n2.png,2,6,cat\n",
        "file,pet_breed,label_source\n0.png,dog,me\n1.png,cat,me\n2.png,cat,you\n",
        "file,old_label,label\n0.png,cat,dog\n1.png,cat,cat\n2.png,dog,cat\n",
        "file,label,is_valid\n0.png,dog,1\n1.png,cat,1\n2.png,cat,0\n",
    ],
)
def test_labels_in_a_csv_as_people_save_it(text, given):
    fill("images", count=3)
    Path("d/labels.csv").write_bytes(text.encode())
    assert labelled(given) == PETS


def test_a_split_column_and_numbers_in_their_order():
    fill("", count=4)
    Path("d/a.csv").write_text("id,y,set\n0,10,Train\n1,2,train\n2,2.0,valid\n3,10,test\n")
    assert open_source("d", None, None).classes == ("2", "10")
    assert labelled("d") == {
        ("train", "0"): "10",
        ("train", "1"): "2",
        ("val", "2"): "2",
        ("test", "3"): "10",
    }


@pytest.mark.parametrize("given", ["d", "d/train.csv"])
def test_a_kaggle_competition(given):
    fill("train_images", "test_images", count=3)
    Path("d/train.csv").write_text("id,label\n0,dog\n1,cat\n2,cat\n")
    Path("d/test.csv").write_text("id\n0\n1\n2\n")
    Path("d/sample_submission.csv").write_text("id,label\n0,cat\n1,cat\n2,cat\n")
    assert labelled(given) == PETS
    assert open_source(given, None, None).train.name(0).startswith("train_images")
    assert "test.csv lists images but no labels" in found(given)[1]


@pytest.mark.parametrize(
    ("columns", "cells", "parts"),
    [
        ("is_valid", "False False False True", "train train train test"),
        ("is_training_image", "1 0 1 1", "train test train train"),
        ("is_val,is_test", "0,0 0,0 1,0 0,1", "train train val test"),
        (
            "source,set",
            "train14,train train14,train train14,test train14,val",
            "train train test val",
        ),
    ],
)
def test_splits_as_tables_mark_them(columns, cells, parts):
    fill("", count=4)
    pets = ["cat", "dog"] * 2
    rows = "".join(f"{n}.png,{pets[n]},{cell}\n" for n, cell in enumerate(cells.split()))
    Path("d/a.csv").write_text(f"file,animal,{columns}\n{rows}")
    assert labelled("d") == {(part, str(n)): pets[n] for n, part in enumerate(parts.split())}


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("cat_images dog_images", "cat_images dog_images"),
        ("part_bent part_ok", "part_bent part_ok"),
        ("skin_images_part_1 skin_images_part_2", "a b"),
        ("images lung_masks", "a b"),
    ],
)
def test_a_table_labels_only_folders_that_are_no_classes(folders, classes):
    fill(*folders.split())
    rows = "".join(f"{name}/0.png,a\n{name}/1.png,b\n" for name in folders.split())
    Path("d/notes.csv").write_text(f"file,camera\n{rows}")
    assert open_source("d", None, None).classes == tuple(classes.split())


def test_one_table_for_images_in_split_folders():
    fill("train", "test", count=4)
    rows = (f"{part}/{n}.png,{('cat', 'dog')[n % 2]}\n" for part in BOTH for n in range(4))
    Path("d/labels.csv").write_text("".join(rows))
    assert found() == (BOTH, "")


def test_a_table_in_each_split():
    fill("train", "test", count=4)
    for part in ("train", "test"):
        rows = "".join(f"{n}.png, {n % 2}, {1 - n % 2}\n" for n in range(4))
        Path("d", part, "_classes.csv").write_text(f"filename, cat, dog\n{rows}")
    assert found() == (BOTH, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"image,label\n9.png,cat\n0.png,cat\n1.png,dog", "Line 2 .* '9.png'"),
        (b"image,label\n0.png,cat\n0.png,dog", "Line 3 .* one label an image"),
        (b"image,cat,dog\n0.png,1,1\n1.png,0,1\n2.png,1,0", "one label an image"),
        (b"image,size,coat\n0.png,s,a\n1.png,s,b\n2.png,l,b", "size, coat .* `label`"),
        (b"image,label,split\n0.png,cat,1\n1.png,cat,2", "train, val and test"),
        (b"image,y,set\n0.png,a,train\n1.png,a,test\n2.png,b,spare", "set .* 'spare'"),
        (b"image,label\n0.png,caf\xe9", "Save it as CSV UTF-8"),
        (b"", "No column"),
    ],
)
def test_an_unclear_csv_names_the_cause(content, message):
    fill("", count=3)
    Path("d/labels.csv").write_bytes(content)
    with pytest.raises(PruneryError, match=message):
        open_source("d/labels.csv", None, None)


def table(*rows, header="image,label", **options):
    fill("", count=6)
    Path("d/labels.csv").write_text("\n".join(filter(None, [header, *rows])), "utf-8")
    return open_source("d/labels.csv", None, None, **options).classes


@pytest.mark.parametrize(
    ("header", "row", "rest"),
    [
        ("image,label", "2.png,rose, red", ""),
        ("image,label,", "2.png,rose, red", ","),
        ("image,label,split", "2.png,rose, red,train", ",train"),
        ("image,label,notes", "2.png,rose, red,", ","),
        ("image,kind", "2.png,rose, red", ""),
        ("", "2.png,rose, red", ""),
    ],
)
def test_a_row_with_extra_cells_is_named(header, row, rest):
    rows = [f"0.png,rose{rest}", f"1.png,tulip{rest}", row, f"3.png,tulip{rest}"]
    with pytest.raises(PruneryError, match=rf"Line {3 + bool(header)} .* more cells .* 'red'"):
        table(*rows, header=header)
    rows[2] = f'2.png,"rose, red"{rest}'
    assert table(*rows, header=header) == ("rose", "rose, red", "tulip")


@pytest.mark.parametrize("others", [("cat", "dog"), ("0", "1")])
@pytest.mark.parametrize(
    "cell",
    ["", ",", ',"  "', ",\u200b", ",NaN", ",nan", ",None", ",NULL", ",N/A", ",NA", ",<NA>", ",#N/A",
     ",#REF!", ",-", ",?", ",-1", ",[]", ",\"['cat', 'dog']\"", ",cat\0", ',"cat'],
)  # fmt: skip
def test_a_row_with_no_real_label_is_named(cell, others):
    rows = [f"{n}.png,{others[n % 2]}" for n in range(6)]
    rows[2] = f"2.png{cell}"
    with pytest.raises(PruneryError, match=r"On line 4 of .*labels\.csv, 2\.png has"):
        table(*rows)


@pytest.mark.parametrize(
    ("header", "cells"),
    [("image,cat,dog", "1,0 0,1 0,0 1,0"), ("image,class_id,class_name", "0,cat 1,dog 1, 0,cat")],
)
def test_so_is_a_gap_in_one_hot_or_twin_columns(header, cells):
    with pytest.raises(PruneryError, match=r"line 4 .* 2\.png has no label"):
        table(*(f"{n}.png,{cell}" for n, cell in enumerate(cells.split())), header=header)


@pytest.mark.parametrize("label", ["null", "NaN", '" "'])
def test_so_is_a_json_line(label):
    fill("", count=3)
    labels = enumerate(['"cat"', '"dog"', label])
    lines = (f'{{"file_name": "{n}.png", "label": {each}}}' for n, each in labels)
    Path("d/metadata.jsonl").write_text("\n".join(lines))
    with pytest.raises(PruneryError, match=r"line 3 .* 2\.png has"):
        found()


@pytest.mark.parametrize("names", ["dent none", "ka na", "-1 1", "+ - 7", "A a"])
def test_classes_that_only_look_like_gaps_or_slips(names):
    rows = (f"{n}.png,{name}" for n, name in enumerate(names.split() * 2))
    assert table(*rows) == tuple(names.split())


@pytest.mark.parametrize("names", [("Mild", "None"), ("Cat", "cat"), ("cat", "cat.")])
def test_a_doubtful_class_is_one_once_it_is_named(names):
    rows = [f"{n}.png,{name}" for n, name in enumerate(names * 2)]
    with pytest.raises(PruneryError, match="--classes"):
        table(*rows)
    assert table(*rows, classes=names) == names


@pytest.mark.parametrize(
    ("header", "cells"), [("image,camera,label", "a, a, b,"), ("image,weight", "1.5 1.5 2")]
)
def test_no_other_column_stands_in_for_missing_labels(header, cells):
    with pytest.raises(PruneryError, match="lists images but no labels"):
        table(*(f"{n}.png,{cell}" for n, cell in enumerate(cells.split())), header=header)


def test_a_table_that_contradicts_the_class_folders_is_not_passed_over():
    fill("monday", "tuesday")
    rows = "".join(f"{day}/0.png,cat\n{day}/1.png,dog\n" for day in ("monday", "tuesday"))
    Path("d/labels.csv").write_text(f"file,label\n{rows}")
    with pytest.raises(PruneryError, match=r"monday several labels \(cat, dog\)"):
        found()
    assert found(classes=["monday", "tuesday"])[0] == {"train": {"monday": 2, "tuesday": 2}}
    assert found("d/labels.csv")[0] == {"train": BOTH["train"]}
    Path("d/labels.csv").write_text(f"file,label\n{rows.replace('dog', 'cat')}")
    assert "labels.csv is not read" in found()[1]


def test_numbered_folders_with_the_same_folders_inside_are_classes_only_when_named():
    fill(*(f"fold{n}/{name}" for n in (1, 2) for name in ("cat", "dog")))
    with pytest.raises(PruneryError, match="fold1, fold2 may not be classes"):
        found()
    assert found(classes=["fold1", "fold2"]) == ({"train": {"fold1": 4, "fold2": 4}}, "")


def test_deep_images_on_two_scales_are_refused():
    for name, top in (("a", 1), ("b", 200)):
        Path("d", name).mkdir(parents=True)
        Image.fromarray(np.full((4, 4), top, np.float32)).save(f"d/{name}/0.tif")
    with pytest.raises(PruneryError, match="different scales"):
        found()
