import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import prunery
from prunery.cli.main import main
from prunery.data.dataset import open_parts
from prunery.data.held_out import three_splits
from prunery.data.opening import open_source
from prunery.importers.models.weights import read_state, write_state
from prunery.runs.folder import RunFolder
from prunery.runs.report.verdict import verdict
from tests.helpers import TINY, blobs, result_of, write_folder
from tests.nets import tiny

pytestmark = pytest.mark.filterwarnings("ignore::prunery.PruneryWarning")


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """Blobs, and half as many of no colour, on which two models may well differ."""
    folder = tmp_path_factory.mktemp("flat")
    unclear = np.random.default_rng(1).integers(30, 190, (90, 8, 8, 3), np.uint8)
    for number, image in enumerate([*blobs()["x_train"], *unclear]):
        Image.fromarray(image).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def taught(tmp_path_factory, flat, pruned_run):
    out = tmp_path_factory.mktemp("taught")
    words = f"prune {TINY} --weights {pruned_run} --dataset {flat} --epochs 2 --sparsity 0.9"
    assert main(f"{words} --quantize int16 --out {out}".split()) == 0
    return out


def held_out(flat):
    test = three_splits(open_source(flat, 3, None, needs_labels=False))[2]
    return [flat / test.name(n) for n in range(len(test))]


def agreement(first, second, files):
    a, b = ([each.label for each in prunery.Engine(m).predict(files)] for m in (first, second))
    return pytest.approx(100 * np.mean(np.array(a) == b))


def test_the_dense_model_teaches_and_nothing_speaks_of_accuracy(cli, flat, npz, taught, with_int8):
    shutil.copytree(taught, "o", ignore=shutil.ignore_patterns("result.json"))
    printed, result = cli("prune --config o/config.yaml --out o"), result_of("o")
    expected = agreement("o/model.prunery", "o/dense.prunery", held_out(flat))
    assert result["test_agreement"] == expected
    assert result["int8_test_agreement"] > 80
    assert f"dense model on {result['test_agreement']:.2f}%" in printed.out
    page = re.sub(r"base64,[^\"]*", "", Path("o/report.html").read_text())
    for text in (printed.out, printed.err, page, json.dumps(result)):
        assert "accura" not in text.lower()
    assert json.loads(cli(f"eval o --dataset {npz} --json").out)["accuracy"] > 90
    assert "no labels" in cli("report o o --out study").out + Path("study/report.html").read_text()


def test_max_drop_bounds_disagreement(flat, pruned_run, dense_weights, npz, cli):
    model = tiny()
    model.load_state_dict(read_state(dense_weights))
    normalisation = result_of(pruned_run)["preprocess"]
    options = {"epochs": 1, "batch_size": 32, "seed": 1, "tensorboard": False, "out": "o"}
    result = prunery.prune(model, flat, max_drop=10, **normalisation, **options)
    assert result.goal["stages"]
    assert result.val_agreement >= 90
    assert all(t["fits"] == (t["val_agreement"] >= 90) for t in result.goal["points"])
    assert "agreement" in repr(result)
    # The classes have no names, so a labelled dataset's are taken in order, rebuilt or not.
    Path("o/model.prunery").unlink()
    prunery.prune(model, flat, max_drop=10, **normalisation, **options)
    assert json.loads(cli(f"eval o --dataset {npz} --json").out)["accuracy"] > 90


def test_a_checkpoint_alone_gives_the_number_of_classes(cli, flat):
    write_state(tiny(8), Path("w.safetensors"))
    command = f"prune {TINY} --weights w.safetensors --dataset {flat} --epochs 1 --out o"
    assert "Give the --mean and --std" in " ".join(cli(command, 2).err.split())
    assert not Path("o").exists()
    cli(f"{command} --mean 0.4 --std 0.2 --sparsity 0.5")
    assert result_of("o")["classes"] == list("01234567")


def test_a_run_with_numbered_classes_goes_on_with_labelled_images(cli, flat, npz, dense_weights):
    start = f"--weights {dense_weights} --mean 0.43 --std 0.25"
    cli(f"prune {TINY} {start} --dataset {flat} --epochs 1 --for size --out o")
    assert "accura" not in re.sub(r"base64,[^\"]*", "", Path("o/report.html").read_text()).lower()
    cli(f"prune {TINY} --weights o --dataset {npz} --epochs 1 --out later")
    assert result_of("later")["classes"] == ["red", "green", "blue"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prune {} --weights {} --classes one", "two classes or more"),
        ("train {}", "`train` needs them"),
        ("prune {}", "Give one with --weights"),
        ("prune {} --weights {} --dense-epochs 1", "--dense-epochs 0"),
        ("prune {} --weights {} --recipe ce-only", "--recipe ce-only needs them"),
        ("prune {} --weights {} --recipe bacp --pretrained-loss-weight 0", "bacp needs them"),
    ],
)
def test_what_needs_labels_is_refused(cli, flat, pruned_run, words, message):
    assert message in cli(words.format(f"{TINY} --dataset {flat} --out o", pruned_run), 2).err
    assert not Path("o").exists()


def test_model_commands_take_a_flat_folder(cli, flat, pruned_run):
    files, model = held_out(flat), pruned_run / "model.prunery"
    found = json.loads(cli(f"quantize {model} --dataset {flat} --out q.prunery --json").out)
    assert found["test_agreement"] == agreement("q.prunery", model, files)
    found = json.loads(cli(f"bench {model} --dataset {flat} --seconds 1 --no-int8 --json").out)
    assert found["agreement"]["engine"] == agreement(model, pruned_run / "dense.prunery", files)
    printed = cli(f"export {model} --quantize int8 --dataset {flat} --out m.onnx").out
    pixels = torch.tensor(np.stack([Image.open(each) for each in files])).permute(0, 3, 1, 2) / 255
    mean, std = (
        torch.tensor(v)[:, None, None] for v in result_of(pruned_run)["preprocess"].values()
    )
    images = ((pixels - mean) / std).numpy()
    int8 = onnxruntime.InferenceSession("m.onnx").run(None, {"images": images})[0]
    same = int8.argmax(1) == prunery.Engine(model)(images).argmax(1)
    assert f"has {100 * same.mean():.2f}% agreement" in printed
    assert "class folders" in cli(f"eval {model} --dataset {flat}", 2).err


@pytest.mark.parametrize(
    ("folders", "known", "sizes"),
    [
        (["", "runs/a"], (), (2, None)),
        (["archive/images"], (), (2, None)),
        (["train", "test"], (), (2, 2)),
        (["cat"], (), None),
        (["images"], ("images", "text"), None),
        (["train", "car"], (), None),
    ],
)
def test_which_folders_have_no_labels(folders, known, sizes):
    for folder in folders:
        Path("d", folder).mkdir(parents=True, exist_ok=True)
        for name in ("model.prunery",) if "runs" in folder else ("1.png", "2.png"):
            Image.new("RGB", (4, 4)).save(Path("d", folder, name), "PNG")
    source = open_source("d", None, None, classes=known, needs_labels=False)
    assert source.unlabelled == bool(sizes)
    assert not source.notes
    assert not sizes or (len(source.train), source.test and len(source.test)) == sizes


def test_labelled_and_unlabelled_parts_are_not_mixed(flat):
    labelled = write_folder("d")
    for train, test, message in ((flat, labelled, "cannot be used"), (labelled, flat, "class")):
        with pytest.raises(prunery.PruneryError, match=message):
            open_parts({"train": train, "test": test}, None, None, None)


@pytest.mark.parametrize(
    ("images", "changed", "level"),
    [(500, 2, "good"), (20, 0, "caution"), (500, 40, "caution"), (500, 150, "bad")],
)
def test_the_verdict_follows_disagreement(taught, images, changed, level):
    row = {"images": images, "correct": images - changed, "lost": changed, "gained": 0}
    result = replace(
        RunFolder(taught).read_result(),
        by_class=[row | {"name": name} for name in "ab"],
        test_images=2 * images,
        test_accuracy=100 - 100 * changed / images,
        quantization=None,
    )
    assert verdict(result)["level"] == level


def test_what_a_run_without_labels_lost_is_built_again(cli, taught):
    names = ["dense.prunery", "changes.json"]
    shutil.copytree(taught, "o", ignore=shutil.ignore_patterns(*names))
    assert "dense.prunery, changes.json" in cli("report o").err
    cli("prune --config o/config.yaml --out o")
    assert all(Path("o", name).read_bytes() == (taught / name).read_bytes() for name in names)
