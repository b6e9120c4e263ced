"""`eval` and `predict` where only what the manual names for them is installed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT, TINY, result_of, write_folder

PROGRAM = """
import sys
absent = "torch torchvision timm transformers matplotlib onnx onnxruntime filelock jinja2"
sys.modules.update(dict.fromkeys(absent.split()))
from prunery.cli.main import main
for command in sys.argv[1:]:
    assert main([*command.split(), "--json"]) == 0, command
    print("END")
"""


def test_the_figures_are_those_of_the_runs(cli, npz, pruned_run):
    root = write_folder("d", [("", "train")])
    rows = (f"{file},{file.parent.name}\n" for file in sorted(root.rglob("*.png")))
    Path("labels.csv").write_text("image,label\n" + "".join(rows))
    cli(f"train {TINY} --dataset d --epochs 1 --out run")
    # Its split must be drawn again, and be recognised by its digest.
    shutil.copytree("run", "unrecorded", ignore=shutil.ignore_patterns("split.json"))
    runs = {"run": "d", "unrecorded": "d", "./run": "labels.csv", pruned_run: npz}
    commands = [f"eval {run} --dataset {dataset}" for run, dataset in runs.items()]
    commands += [f"predict {ROOT}/tests/fixtures/format-1/run d", "predict run/model.prunery d"]
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, *commands], text=True)
    found = [json.loads(each) for each in printed.split("END")[:-1]]
    for run, scores in zip(runs, found, strict=False):
        result = result_of(run)
        assert scores["images"] == result["test_images"] and scores.get("held_out", True)
        assert scores["accuracy"] == result["test_accuracy"]
    assert len(found[-2]) == 60
    assert found[-1] == json.loads(cli("predict run d --json").out)
