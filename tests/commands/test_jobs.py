import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchvision import datasets, transforms

import prunery
from prunery.compress.peers import onnx_runtime
from tests.helpers import (
    ROOT,
    TINY,
    blobs,
    metrics_of,
    relative_error,
    result_of,
    weights_of,
    words_in_plots,
    write_folder,
)
from tests.nets import tiny

QUICK = {"batch_size": 16, "seed": 1, "tensorboard": False, "epochs": 2}


def test_the_result_is_what_torch_finds_in_the_saved_weights(pruned_run):
    result, arrays, model = result_of(pruned_run), blobs(), tiny().eval()
    model.load_state_dict(safetensors.torch.load_file(pruned_run / "weights.safetensors"))
    images = transforms.Normalize(**result["preprocess"])(
        torch.tensor(arrays["x_test"]).permute(0, 3, 1, 2) / 255
    )
    right = model(images).argmax(1).numpy() == arrays["y_test"]
    assert result["test_images"] == 61
    assert result["test_accuracy"] == pytest.approx(100 * right.mean())
    assert result["test_accuracy"] > 90
    assert result["nonzero_weights"] == weights_of(model).count_nonzero() == 816 - 652
    assert result["file_bytes"] == (pruned_run / "model.prunery").stat().st_size
    assert result["macs"] == prunery.count_macs(prunery.load(pruned_run), images)
    assert [epoch["phase"] for epoch in metrics_of(pruned_run)] == ["dense"] * 4 + ["prune"] * 4


def test_the_config_repeats_the_run_and_a_second_call_trains_nothing(cli, pruned_run):
    command = f"prune --config {pruned_run / 'config.yaml'} --out again"
    cli(command)
    assert result_of("again")["weights_digest"] == result_of(pruned_run)["weights_digest"]
    assert "finished already" in cli(command).err
    assert "--sparsity was 0.8, now 0.5" in cli(f"{command} --sparsity 0.5", 2).err
    np.savez("other.npz", **blobs(150))
    assert "--dataset had other contents" in cli(f"{command} --dataset other.npz", 2).err


def test_the_test_images_select_nothing(cli, pruned_run):
    arrays = blobs()
    np.savez("other.npz", **arrays | {"y_test": np.roll(arrays["y_test"], 1)})
    cli(f"prune --config {pruned_run / 'config.yaml'} --dataset other.npz --out o")
    assert result_of("o")["weights_digest"] == result_of(pruned_run)["weights_digest"]
    assert result_of("o")["verdict"]["headline"].startswith("Do not ship")


def test_a_drawn_seed_is_recorded_and_reused(cli, npz):
    command = f"train {TINY} --seed 0 --dataset {npz} --epochs 1 --json"
    first, second = (json.loads(cli(command).out) for _ in range(2))
    assert first == second
    assert first["seed"] > 0
    assert first["dense_test_accuracy"] is None


@pytest.mark.parametrize("extra", ["", "--fixed-fraction 0 --skip-downsample 0"])
def test_the_soft_filter_papers_command_hands_over_a_smaller_network(cli, npz, extra):
    cli(
        f"train --arch resnet20 --dataset {npz} --regularize cutout --prune soft_filter --epochs 2 "
        "--lr 0.1 --batch-size 128 --pruning-rate 0.9 --n-holes-cutout 1 --length-cutout 2 "
        "--augment "
        "--alpha-mixup 1.0 --epoch-prune 1 --prune-start-epoch 1 --momentum 0.9 "
        f"--decay 1e-4 --seed 3 --out o {extra}"
    )
    result = result_of("o")
    assert result["macs"] < 0.88 * result["dense_macs"]
    assert result["logit_error"] < 1e-4


@pytest.mark.parametrize(
    "ablation", ["", "--head absent --keep-epoch last", "--head frozen --head-width 4"]
)
def test_bacp_logs_its_four_losses(cli, npz, dense_weights, ablation):
    torch.save(tiny(9).state_dict(), "imagenet.pt")
    cli(
        f"prune {TINY} --dataset {npz} --recipe bacp --weights {dense_weights} "
        f"--pretrained-weights imagenet.pt --epochs 3 --out o {ablation}"
    )
    first, second, finetune = metrics_of("o")
    assert set(first["losses"]) == {"cross_entropy", "pretrained", "finetuned", "snapshot"}
    assert first["losses"]["snapshot"] == 0 < second["losses"]["snapshot"]
    assert (finetune["phase"], list(finetune["losses"])) == ("finetune", ["cross_entropy"])
    assert safetensors.torch.load_file("o/weights.safetensors").keys() == tiny().state_dict().keys()


def test_the_filters_recipe_gives_an_ordinary_narrower_network(cli, npz, pruned_run, dense_weights):
    cli(
        f"prune {TINY} --dataset {npz} --recipe filters --keep 0.5 "
        f"--weights {dense_weights} --epochs 2 --out o"
    )
    assert [tuple(p.shape[:2]) for p in prunery.load("o").parameters() if p.ndim > 1] == [
        (4, 3),
        (4, 4),
        (3, 4),
    ]
    assert "zeros" not in cli("export o --out o.onnx").out
    assert "do not skip zeros" in cli(f"export {pruned_run} --format onnx --out sparse.onnx").out


def test_exports_have_a_free_batch(cli, pruned_run):
    import onnx

    cli(f"export {pruned_run} --out m.onnx")
    cli(f"export {pruned_run} --format torch --out m.pt2")
    onnx.checker.check_model("m.onnx", full_check=True)
    for count in (1, 5):
        images = torch.randn(count, 3, 8, 8)
        expected = prunery.load(pruned_run)(images)
        assert relative_error(onnx_runtime(onnx.load("m.onnx"))(images.numpy()), expected) < 1e-4
        assert relative_error(torch.export.load("m.pt2").module()(images), expected) < 1e-4


def test_the_search_delivers_the_sparsest_model_that_fits(cli, npz, dense_weights, drawn):
    cli(
        f"prune {TINY} --dataset {npz} --weights {dense_weights} --epochs 2 --max-drop 6 "
        "--max-class-drop 20 --recipe iterative --out o"
    )
    result = result_of("o")
    trials = result["search"]["trials"]
    assert {trial["fits"] for trial in trials} == {True, False}
    assert result["search"]["chosen"] == max(
        t["amount"] for t in trials if t["drop"] <= 6 and t["class_drop"] <= 20
    )
    assert result["sparsity"] == pytest.approx(result["search"]["chosen"], abs=0.002)
    assert result["dense_val_accuracy"] - result["val_accuracy"] <= 6
    tried, _by_size, curves, *_ = words_in_plots("o")
    assert tried >= {"dense", *(str(trial["amount"]) for trial in trials)}
    assert curves >= {"prune", "Training loss"}


def test_a_cut_network_is_named_at_once_and_flagged(cli, npz, dense_weights):
    printed = cli(
        f"prune {TINY} --dataset {npz} --weights {dense_weights} --epochs 2 "
        "--sparsity 0.999 --out o"
    )
    assert printed.err.index("Pruning has emptied") < printed.err.index("prune 2/2")
    assert "Do not ship" in printed.out
    assert "No path is left" in printed.out


def test_an_engine_that_disagrees_delivers_nothing(cli, npz, monkeypatch):
    def astray(*_, **__):
        raise prunery.PruneryError("They differ.")

    monkeypatch.setattr("prunery.compress.build.checked_shrink", astray)
    assert "weights are safe" in cli(f"train {TINY} --dataset {npz} --epochs 1 --out o", 2).err
    assert not Path("o/model.prunery").exists()


@pytest.mark.parametrize("form", ["dataset", "loader", "sampler", "pictures", "path"])
def test_prune_from_python_leaves_the_callers_model_alone(form, npz):
    arrays, model = blobs(), tiny()
    tensors = TensorDataset(
        torch.tensor(arrays["x_train"]).permute(0, 3, 1, 2) / 64 - 2,
        torch.tensor(arrays["y_train"]),
    )
    data = {
        "dataset": lambda: tensors,
        "loader": lambda: DataLoader(tensors, 7, shuffle=True),
        "sampler": lambda: DataLoader(tensors, 7, sampler=SubsetRandomSampler(range(100))),
        "pictures": lambda: datasets.ImageFolder(write_folder("d") / "train"),
        "path": lambda: npz,
    }[form]()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = prunery.prune(model, data, sparsity=0.5, exclude=["3.*"], dense_epochs=10, **QUICK)
    assert model.training
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)
    images = result.train_images + result.copies["val_images"] + result.test_images
    assert images == {"sampler": 100, "pictures": 60, "path": 241}.get(form, 180)
    assert result.model[3][2].weight.all()
    assert result.nonzero_weights == 792 // 2
    images = tensors.tensors[0][:4]
    assert relative_error(prunery.Engine(result.path)(images.numpy()), result.model(images)) < 1e-4
    assert result.test_accuracy > 80


@pytest.mark.parametrize("recipe", ["straight-through", "bacp", "filters"])
def test_a_grey_model_that_flattens_with_view(cli, npz, recipe):
    cli(
        f"prune {TINY} --arch tests.nets:flattens_with_view --dataset {npz} --epochs 2 --out o "
        f"--recipe {recipe} --pretrained-loss-weight 0 --regularize cutout --length-cutout 2"
    )
    assert result_of("o")["input_shape"] == [1, 8, 8]
    assert result_of("o")["logit_error"] < 1e-4


def test_a_datasets_own_normalisation_is_recorded():
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)])
    train, test = (
        datasets.ImageFolder(write_folder("d") / part, steps) for part in ("train", "test")
    )
    result = prunery.prune(
        "tests.nets:tiny", train, test=test, sparsity=0.5, dense_epochs=6, **QUICK
    )
    assert result.preprocess == {"mean": [0.5] * 3, "std": [0.2] * 3}
    answers = prunery.Engine(result.path).predict(path for path, _ in test.samples)
    logits = result.model(torch.stack([image for image, _ in test]))
    expected = (logits / result.confidence["temperature"]).softmax(1).max(1)
    assert [answer.label for answer in answers] == [test.classes[n] for n in expected.indices]
    assert [answer.probability for answer in answers] == pytest.approx(
        expected.values.tolist(), abs=1e-4
    )


def test_the_documented_own_loop_runs():
    page = (ROOT / "docs" / "python.md").read_text()
    (example,) = [
        block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "after_step" in block
    ]
    model = tiny()
    loader = DataLoader(TensorDataset(torch.randn(24, 3, 8, 8), torch.arange(24) % 3), 8)
    exec(example, {"model": model, "loader": loader, "epochs": 2})
    assert weights_of(model).count_nonzero() == 816 - 734
    assert prunery.Engine("model.prunery").input_shape == (3, 8, 8)
