"""No command scores a model on its own training images and calls them held out."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from prunery.cli.main import main
from prunery.commands import evaluate
from prunery.commands.inputs import images as data_inputs
from prunery.commands.model_images import open_images
from prunery.commands.model_splits import answers_to
from prunery.compress import labelled
from prunery.data.opening import open_source
from prunery_runtime.graph.model_file import read_model
from tests.helpers import TINY, blobs, result_of

TRAIN = f"train {TINY} --epochs 1"


def add_photos(root, numbers):
    images = blobs(200)["x_train"]
    for number in numbers:
        path = Path(root, "abc"[number % 3], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[number]).save(path)


def recorded(run, part):
    return {entry.split()[1] for entry in json.loads(Path(run, "split.json").read_text())[part]}


def names(split):
    return {split.name(n) for n in range(len(split))}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """`new` and `old` are runs on `d`. The second is as earlier releases made them."""
    root = tmp_path_factory.mktemp("runs")
    add_photos(root / "d", range(120))
    assert main(f"{TRAIN} --dataset {root}/d --out {root}/new".split()) == 0
    with pytest.MonkeyPatch.context() as patch:
        opened = data_inputs.open_parts
        patch.setattr(data_inputs, "open_parts", lambda *a: replace(opened(*a), by_position=True))
        assert main(f"{TRAIN} --dataset {root}/d --out {root}/old".split()) == 0
    (root / "old" / "split.json").rename(root / "split.json")
    return root


@pytest.fixture(autouse=True)
def here(made):
    shutil.copytree(made, ".", dirs_exist_ok=True)


@pytest.fixture
def scored(cli, monkeypatch):
    """The files that `eval` scores, its figures and its messages."""

    def score(words):
        files = set()

        def spy(engine, split):
            files.update(names(split))
            return answers_to(engine, split)

        monkeypatch.setattr(evaluate, "answers_to", spy)
        printed = cli(f"eval {words} --json")
        return files, json.loads(printed.out), printed.err

    return score


def test_the_record_lists_each_file_by_its_digest():
    record, result = json.loads(Path("new/split.json").read_text()), result_of("new")
    listed = sorted(record["train"] + record["val"] + record["test"])
    assert listed == sorted(
        f"{hashlib.sha256(file.read_bytes()).hexdigest()[:16]} {file.relative_to('d')}"
        for file in Path("d").rglob("*.png")
    )
    assert len(record["train"]) == result["train_images"]
    assert len(record["test"]) == result["test_images"]


def test_added_photos_bring_no_training_photo_into_the_test(scored):
    add_photos("d", range(120, 200))
    files, scores, said = scored("new --dataset d")
    assert files > recorded("new", "test") and not files & recorded("new", "train")
    assert scores["held_out"] and not said
    images = open_images(read_model("new/model.prunery"), Path("new/model.prunery"), "d")
    assert names(images.test) == files and names(images.val) > recorded("new", "val")
    _, scores, said = scored("new --dataset d --split all")
    assert scores["trained_on"] == len(recorded("new", "train")) and "of these 200" in said


def test_training_photos_in_a_test_folder_are_not_scored(scored):
    shutil.copytree("d", "e/test")
    add_photos("e/train", range(120, 150))
    files, _, said = scored("new --dataset e")
    assert files == {f"test/{name}" for name in recorded("new", "test")}
    assert "Left out of the test split" in said


def test_a_folder_of_new_photos_is_scored_whole_but_for_stray_copies(scored):
    add_photos("e", range(120, 150))
    new = {str(file.relative_to("e")) for file in Path("e").rglob("*.png")}
    shutil.copy(Path("d", min(recorded("new", "train"))), "e/a/copy.png")
    files, scores, said = scored("new --dataset e")
    assert files == new and not scores["drawn"] and "1 of 31 images" in said


def test_a_test_folder_is_scored_whole_only_beside_a_training_folder(scored):
    shutil.copy("new/model.prunery", "m.prunery")
    shutil.copytree("d", "e/test")
    assert scored("m.prunery --dataset e/test")[0] == recorded("new", "test")
    Path("e/train").mkdir()
    assert len(scored("m.prunery --dataset e/test")[0]) == 120
    assert scored("new --dataset e/test")[0] == recorded("new", "test")


def test_a_file_without_its_run_is_not_vouched_for(cli, scored):
    shutil.copy("new/model.prunery", "m.prunery")
    files, scores, said = scored("m.prunery --dataset d")
    assert files == recorded("new", "test")
    assert not scores["held_out"] and "no run's record" in said
    assert "held out" not in cli("eval m.prunery --dataset d").out
    assert "held out" in cli("eval new --dataset d").out


def test_bench_scores_both_models_on_what_neither_was_trained_on(cli, monkeypatch):
    scored, outputs = [], labelled.LabelledImages.outputs

    def spy(images, run, split):
        scored.append(names(split))
        return outputs(images, run, split)

    monkeypatch.setattr(labelled.LabelledImages, "outputs", spy)
    cli("bench new --dense old/model.prunery --dataset d --seconds 1 --no-int8 --json")
    assert len(scored) == 2 and scored[0] == scored[1]
    assert not scored[0] & (recorded("new", "train") | recorded(".", "train"))


def test_the_same_photos_in_another_form_are_not_vouched_for(scored):
    np.savez("d.npz", x=blobs(120)["x_train"], y=np.array([*"abc"] * 40))
    _, scores, said = scored("new --dataset d.npz")
    assert not scores["held_out"] and "no run's record" in said


def test_an_earlier_releases_split_is_drawn_again_while_its_dataset_is_unchanged(cli, scored):
    listing = open_source("d", None, None).train
    tenth = {listing.name(n) for n in np.random.RandomState(0).permutation(120)[:12]}
    files, scores, _ = scored("old --dataset d")
    assert files == tenth and scores["held_out"]
    assert "finished already" in cli(f"{TRAIN} --dataset d --out old").err
    cli(f"{TRAIN} --dataset d --weights old --image-size 6 --out later")
    assert recorded("later", "test") == tenth and recorded("later", "val") == recorded(".", "val")


def test_an_earlier_releases_run_vouches_for_nothing_once_its_dataset_changed(cli, scored):
    add_photos("d", [120])
    assert "nothing shows which of these images" in cli("eval old --dataset d", 2).err
    cli(f"{TRAIN} --dataset d --weights old --out later")
    assert "may have been trained on the images" in result_of("later")["data_notes"][0]
    assert result_of("later")["start_may_know_test"]
    assert not scored("later --dataset d")[1]["held_out"]


@pytest.mark.parametrize("start", ["first", "first/weights.safetensors"])
def test_a_later_run_inherits_what_the_first_trained_on(cli, start):
    # The only photo of a class is trained on, though its own side is the test.
    lone = min(recorded("new", "test"))
    Path("d/z").mkdir()
    Path("d", lone).rename("d/z/lone.png")
    cli(f"{TRAIN} --dataset d --out first")
    assert "z/lone.png" in recorded("first", "train")
    Path("d/z/lone.png").rename(f"d/{lone}")
    shutil.move(f"d/{min(recorded('new', 'train'))}", "d/z")
    cli(f"{TRAIN} --dataset d --weights {start} --out later")
    assert recorded("later", "test") == recorded("new", "test") - {lone}
    assert not result_of("later")["start_may_know_test"]


@pytest.mark.parametrize("by_position", [False, True])
def test_a_resumed_run_keeps_its_record(cli, monkeypatch, by_position):
    opened = data_inputs.open_parts
    monkeypatch.setattr(
        data_inputs, "open_parts", lambda *a: replace(opened(*a), by_position=by_position)
    )
    add_photos("e", range(120, 180))
    command = f"{TRAIN} --dataset e --weights new --out later"
    cli(command)
    first = [recorded("later", part) for part in ("train", "val", "test")]
    Path("later/result.json").unlink()
    cli(command)
    assert [recorded("later", part) for part in ("train", "val", "test")] == first
    assert first[0] > recorded("new", "train")


def test_a_damaged_record_is_named(cli):
    Path("new/split.json").write_text(Path("new/split.json").read_text()[:-9])
    assert "split.json is damaged" in cli("eval new --dataset d", 2).err
