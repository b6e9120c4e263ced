import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import prunery
from prunery.importers.models.build import build_model
from prunery_runtime.graph.model_file import read_model, write_model
from prunery_runtime.graph.tensors import SparseTensor
from tests.helpers import ROOT, lived_in, relative_error, result_of
from tests.nets import tiny

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"


@given(st.sets(st.integers(0, 200_000) | st.sampled_from([254, 255, 256, 510, 65535, 65536])))
def test_gaps_round_trip(positions):
    dense = np.zeros(200_001, np.float32)
    dense[list(positions)] = 1 + np.arange(len(positions))
    sparse = SparseTensor.of(dense)
    for gaps in map(sparse.gaps, (np.uint8, np.uint16)):
        assert np.array_equal(SparseTensor.from_gaps(dense.shape, gaps, sparse.values), dense)


@pytest.mark.filterwarnings("ignore:Pruning has emptied")
def test_size_falls_with_sparsity_and_never_passes_dense_plus_a_header():
    images = torch.randn(2, 3, 32, 32)
    model = lived_in(build_model("resnet20", 10, (3, 32, 32)), images)
    sizes = [
        os.path.getsize(prunery.save(prunery.prune_weights(model, sparsity), images, "m"))
        for sparsity in (0, 0.5, 0.9, 0.99, 0.9995)
    ]
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[0] < 4 * 269_722 + 16_000
    assert sizes[1] < 0.65 * sizes[0]


def test_damage_anywhere_in_a_float32_file_is_refused_by_name():
    model, images = prunery.prune_weights(tiny().eval(), 0.5), torch.randn(2, 3, 8, 8)
    whole = prunery.save(model, images, "m", ["a", "b", "猫"], {"mean": 0.1, "std": 2}).read_bytes()
    assert b".gaps" in whole
    # Damage to the checksum's own name harms nothing.
    name = whole.index(b"crc32")
    for at in set(range(0, len(whole), 5)) - set(range(name, name + 5)):
        Path("damaged").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(prunery.PruneryError, match="damaged is not a usable"):
            read_model("damaged")


def test_a_file_loads_in_a_new_process_without_its_class(pruned_run):
    path = str(pruned_run / "model.prunery")
    script = f"import prunery, torch; print(prunery.load({path!r})(torch.ones(5, 3, 8, 8)).shape)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": ""}
    )
    assert b"[5, 3]" in printed


def test_a_model_that_version_1_could_hold_is_written_in_the_current_version():
    write_model(read_model(FIXTURES / "every-operation.prunery"), "m")
    with safetensors.safe_open("m", "np") as file:
        assert json.loads(file.metadata()["prunery"])["format_version"] == 3
    known = np.load(FIXTURES / "answers.npz")
    assert relative_error(prunery.Engine("m")(known["images"]), known["logits"]) < 1e-4


def test_a_version_1_model_file_opens():
    known = np.load(FIXTURES / "answers.npz")
    path = FIXTURES / "every-operation.prunery"
    assert relative_error(prunery.Engine(path)(known["images"]), known["logits"]) < 1e-4
    assert relative_error(prunery.load(path)(torch.tensor(known["images"])), known["logits"]) < 1e-4


def test_a_version_1_run_folder_opens_and_resumes(cli, npz):
    shutil.copytree(FIXTURES / "run", "old")
    recorded = result_of("old")
    assert f"{recorded['test_accuracy']:.2f}%" in cli(f"eval old --dataset {npz}").out
    cli("report old")
    for finished_work in ("result.json", "stages/pruned.safetensors"):
        os.remove(f"old/{finished_work}")
    cli(f"prune --config old/config.yaml --dataset {npz} --out old")
    assert result_of("old")["sparsity"] == recorded["sparsity"]
    # Processors round differently, so training repeats bit for bit only on the same one.
    again, first = (load_file(f"{run}/weights.safetensors") for run in ("old", FIXTURES / "run"))
    torch.testing.assert_close(again, first, rtol=1e-3, atol=1e-4)
