import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from prunery.cli.main import main
from prunery.commands.run import finish
from prunery.compress import measure, timing
from prunery.compress.search import measurements
from prunery.runs.report import pages, run_page
from prunery.train.loop import Trainer
from tests.helpers import ROOT, TINY, blobs

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
    "HF_HUB_OFFLINE": "1",
}
# Tests that change how the engine plans must not be served an earlier plan.
os.environ["PRUNERY_CACHE"] = ""
measure.SECONDS_ALONE, measure.SECONDS_BESIDE, timing.TURN_SECONDS = 0, 0, 1e-3
# Hundreds of tiny runs have no use for an int8 baseline. The fixture `with_int8` brings it back.
int8_baseline, finish.int8_baseline = finish.int8_baseline, lambda *_: finish.Int8Baseline()
# Drawing its plots is the largest cost of a tiny run. They are still built, and the fixture
# `drawn` draws them.
run_page.data_uri = lambda _: "data:,"


def _engine_twice_as_fast(*arguments, **keywords):
    """A tiny net's file is larger than its weights, so its verdict would hang on a race of a few
    microseconds."""
    measured = measure.measure(*arguments, **keywords)
    ours = measured.rounds["engine"]
    return replace(measured, rounds=measured.rounds | {"dense_onnxruntime": [2 * t for t in ours]})


finish.measure = _engine_twice_as_fast


@pytest.fixture
def drawn(monkeypatch):
    monkeypatch.setattr(run_page, "data_uri", pages.data_uri)


@pytest.fixture
def with_int8(monkeypatch):
    monkeypatch.setattr(finish, "int8_baseline", int8_baseline)


@pytest.fixture
def weighing_clock(monkeypatch):
    """A budget's clock that charges a millisecond for each weight."""

    def weighed(model, *arguments):
        convs = [node for node in model.graph.nodes if node.op == "conv"]
        ms = sum(np.count_nonzero(np.asarray(node.tensors["weight"])) for node in convs)
        return replace(measure.measure(model, *arguments), rounds={"engine": [float(ms)]})

    monkeypatch.setattr(measurements, "measure", weighed)


@pytest.fixture
def wrecking(monkeypatch):
    """Every stage of pruning ends on a model with one answer. Gives a function that stops this."""

    def run_stage(trainer, stage, phases):
        original(trainer, stage, phases)
        if phases and not stage.startswith(("dense", "train")):
            [*trainer.model.parameters()][-1].data[0] = 1e3

    original = Trainer.run_stage
    monkeypatch.setattr(Trainer, "run_stage", run_stage)
    return lambda: monkeypatch.setattr(Trainer, "run_stage", original)


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def npz(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    np.savez(path, **blobs())
    return path


@pytest.fixture(scope="session")
def pruned_run(tmp_path_factory, npz):
    out = tmp_path_factory.mktemp("run")
    words = f"prune {TINY} --dataset {npz} --epochs 4 --sparsity 0.8 --out {out}"
    assert main(words.split()) == 0
    return out


@pytest.fixture(scope="session")
def dense_weights(pruned_run):
    return pruned_run / "stages" / "dense.safetensors"


@pytest.fixture
def cli(capsys):
    """Runs a command line, checks its exit status, and returns what it printed."""

    def run(words, status=0):
        capsys.readouterr()
        actual = main(words.split() if isinstance(words, str) else [str(word) for word in words])
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return run
