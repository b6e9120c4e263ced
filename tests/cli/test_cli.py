import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import TINY, write_folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sparsity 95", "0.95"),
        ("--sparsity 99.5%", "0.995"),
        ("--sparsity nan", "finite"),
        ("--sparsty 0.9", "Did you mean --sparsity"),
        ("--epochs 0", "at least 1"),
        ("--recipe iterativ", "Did you mean iterative"),
        ("--recipe filters --sparsity 0.5", "takes --keep"),
        ("--recipe bacp", "--pretrained-loss-weight 0"),
        ("--max-drop 1 --sparsity 0.5", "not both"),
        ("--arch resnet21", "Did you mean resnet"),
        ("--arch torchvision:resnet_18", "Did you mean torchvision:resnet18"),
        ("--arch tests.nets:tinny", "Did you mean tiny"),
        ("--arch tests.nets:attention", "matmul"),
        ("--arch resnet20 --pretrained", "cannot be had"),
        ("--arch timm:resnet10t --pretrained", "cannot be had"),
        ("--dataset cifar1O", "Did you mean cifar10"),
        ("--dataset text.npz", "not an .npz"),
        ("--weights text.npz", "text.npz"),
        ("--weights missing.pt", "no weights at"),
        ("--config missing.yaml", "no settings file"),
        ("--exclude nothing.*", "matches no"),
        ("--layer-floor 500", "floor"),
        ("--mean 0.1 0.2 --std 1 1", "3 channel"),
        ("--batch-size 1", "BatchNorm"),
        ("--device cuda:99", "GPU"),
        ("--device cpu --cuda-graph", "needs a GPU"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(cli, npz, flags, message):
    Path("text.npz").write_text("hello")
    printed = cli(f"prune {TINY} --dataset {npz} --out o {flags}", 2)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert not Path("o").exists()


def test_someone_elses_files_are_not_overwritten(cli, npz):
    Path("config.yaml").write_text("mine")
    assert "not a run folder" in cli(f"train {TINY} --dataset {npz} --out .", 2).err
    assert Path("config.yaml").read_text() == "mine"


def test_help_imports_nothing_heavy():
    printed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "prunery", "prune", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--sparsity" in printed.stdout
    assert not any(name in printed.stderr for name in ("torch", "numpy", "rich"))


def test_the_main_path_imports_nothing_of_the_papers(npz):
    script = f"""
import sys
import prunery
from prunery.cli.main import main

assert main("prune {TINY} --dataset {npz} --epochs 1 --out pruned".split()) == 0
assert main("train {TINY} --dataset {npz} --epochs 1 --out trained".split()) == 0
assert main(["report", "pruned"]) == 0
assert main(["report", "pruned", "trained"]) == 0
prunery.prune("tests.nets:tiny", {str(npz)!r}, config="pruned/config.yaml", out="pruned")
loaded = [name for name in sys.modules if name.startswith("prunery.papers")]
assert not loaded, loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tensorboard_is_needed_only_if_it_is_asked_for(cli, npz, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    command = f"train --arch tests.nets:tiny --dataset {npz} --epochs 1 --out o"
    assert "`tensorboard` extra" in cli(f"{command} --tensorboard", 2).err
    cli(command)
    assert not Path("o/tensorboard").exists()


def test_predict_and_bench(cli, pruned_run):
    Image.new("RGB", (20, 30), "blue").save("[bold]:smile:.png")
    assert "[bold]:smile:.png   blue" in cli(f"predict {pruned_run} [bold]:smile:.png").out
    assert "no image at gone.png" in cli(f"predict {pruned_run} gone.png", 2).err
    timed = json.loads(cli(f"bench {pruned_run} --seconds 1 --int8 --json").out)
    assert {"dense_onnxruntime", "dense_onnxruntime_int8", "engine"} <= set(timed["latency_ms"])
    assert "sparse" in {step["kernel"] for step in timed["layers"]}


def test_class_names_stay_text(cli):
    names = ["<script>alert(1)<", "[red]$x^$ {{7*7}}", "\x1b[2Jgone"]
    write_folder("d", classes=names)
    cli(f"prune {TINY} --dataset d --epochs 2 --out o")
    page, printed = Path("o/report.html").read_text(), cli("eval o --dataset d").out
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "http" not in page
    assert names[1] in page
    assert names[1] in printed
    assert "\x1b" not in printed
