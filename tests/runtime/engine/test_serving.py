"""The engine in a server: copied, forked, interrupted, and given what a request holds."""

import gc
import io
import multiprocessing
import os
import pickle
import threading
import time
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import prunery
from prunery_runtime.engine import engine as engine_module
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.planning.program import plan
from prunery_runtime.engine.running import jit, threads
from prunery_runtime.engine.running.loaded import LoadedProgram
from prunery_runtime.engine.target import TARGETS
from prunery_runtime.graph.model_file import read_model
from tests.nets import conv_bn, head, tiny
from tests.runtime.engine.cases import assembly, saved_as_int16

PLAIN = {"mean": 0, "std": 1}
IMAGES = np.random.default_rng(0).standard_normal((5, 3, 32, 32), np.float32)


@pytest.fixture
def engine():
    model = nn.Sequential(conv_bn(3, 48), conv_bn(48, 48), head(48))
    return prunery.Engine(prunery.save(model, IMAGES, "m", preprocess=PLAIN), 2)


def test_a_pickled_engine_needs_no_file(engine):
    copy = pickle.dumps(engine)
    os.remove("m")
    assert np.array_equal(pickle.loads(copy)(IMAGES), engine(IMAGES))


@pytest.mark.parametrize("isa", TARGETS)
def test_a_program_planned_on_another_processor_runs_here(engine, isa):
    logits = np.empty((5, 3), np.float32)
    LoadedProgram(plan(lower(read_model("m").graph), TARGETS[isa], 1)).run_images(IMAGES, logits)
    np.testing.assert_allclose(logits, engine(IMAGES), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_helpers_of_its_own_and_keeps_no_batch(engine):
    expected = engine(IMAGES)

    def child():
        batch = IMAGES.copy()
        assert np.array_equal(engine(batch), expected)
        assert "prunery" in [thread.name for thread in threading.enumerate()]
        alive = weakref.ref(batch)
        del batch
        gc.collect()
        assert alive() is None

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("busy_with", ["loading", "its first batch"])
def test_a_fork_while_another_thread_compiles_leaves_a_child_that_works(busy_with, monkeypatch):
    path, batch = (
        saved_as_int16(tiny().eval(), torch.tensor(IMAGES[..., :4, :4])),
        IMAGES[..., :4, :4].repeat(8, 0),
    )
    engine, inside, compiled = prunery.Engine(path, 1), threading.Event(), jit.compiled
    monkeypatch.setattr(engine_module, "_LEAST_WORK_TO_SHARE", 0)

    def slowly(*arguments):
        with llvm.ffi.lib._lock:
            inside.set()
            time.sleep(0.1)
        return compiled(*arguments)

    monkeypatch.setattr(jit, "compiled", slowly)
    work = partial(prunery.Engine, path) if busy_with == "loading" else partial(engine, batch)
    (worker := threading.Thread(target=work)).start()
    assert inside.wait(30)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_equal(prunery.Engine(path, 1)(batch), engine(batch))
    )
    child.start()
    child.join(30)
    child.kill()
    worker.join()
    assert child.exitcode == 0


def test_ctrl_c_between_images_ends_the_batch(engine, monkeypatch):
    monkeypatch.setattr(engine_module, "_MOST_WORK_IN_A_CALL", 1)
    sizes, run = [], LoadedProgram.run_images

    def interrupted(self, images, logits):
        sizes.append(len(images))
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        run(self, images, logits)

    monkeypatch.setattr(LoadedProgram, "run_images", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine(IMAGES.repeat(100, 0))
    monkeypatch.undo()
    assert set(sizes) == {1}
    assert len(sizes) < 250
    assert engine(IMAGES).shape == (5, 3)


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pods/a", {"pods/cpu.max": "300000 100000", "pods/a/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/abc",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_default_threads_follow_a_containers_quota(own, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.available_cores() == cores


def test_windows_yields_with_its_own_call():
    target = replace(TARGETS["avx2"], triple="x86_64-pc-windows-msvc")
    code = assembly([], target)
    assert "SwitchToThread" in code
    assert "sched_yield" not in code


def test_a_picture_in_any_form_gets_one_answer(engine):
    pixels = np.random.default_rng(0).integers(0, 255, (40, 50, 3), np.uint8)
    Image.fromarray(pixels).save("a.png")
    upload = Path("a.png").read_bytes()
    forms = [pixels, [pixels], pixels[None], upload, [upload], io.BytesIO(upload)]
    assert {tuple(engine.predict(form)) for form in forms} == {tuple(engine.predict("a.png"))}


@pytest.mark.parametrize(
    ("outputs", "ending", "chances"),
    [
        (3, nn.Identity(), lambda y: y.softmax(1)),
        (3, nn.Softmax(1), lambda y: y),
        (3, nn.LogSoftmax(1), lambda y: y.exp()),
        (3, nn.Sigmoid(), lambda y: y),
        (1, nn.Identity(), lambda y: torch.cat([1 - y.sigmoid(), y.sigmoid()], 1)),
        (1, nn.Sigmoid(), lambda y: torch.cat([1 - y, y], 1)),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
@torch.no_grad()
def test_predict_gives_the_models_own_probability(outputs, ending, chances, sign):
    model = nn.Sequential(head(3, outputs), ending)
    model[0][2].bias.add_(2 * sign)
    names = "abc"[: max(2, outputs)]
    prunery.save(model, IMAGES, "m", list(names), PLAIN)
    (answer,) = prunery.Engine("m").predict(Image.new("RGB", (32, 32), "white"))
    expected = chances(model(torch.ones(1, 3, 32, 32)))[0]
    assert answer.label == names[expected.argmax()]
    assert answer.probability == pytest.approx(float(expected.max()), abs=1e-5)
