"""Compiled code that is kept between processes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import prunery
from prunery_runtime.engine import engine as engine_module
from prunery_runtime.engine.running import cache
from tests.nets import tiny

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 8, 8), np.float32)


@pytest.fixture
def compiled(monkeypatch):
    """The models that engines have compiled afresh."""
    monkeypatch.setenv("PRUNERY_CACHE", str(Path("cache").absolute()))
    sources, compile_ = [], engine_module._compile
    monkeypatch.setattr(engine_module, "_compile", lambda *a: sources.append(a[0]) or compile_(*a))
    save(0)
    sources.clear()
    return sources


def save(seed):
    torch.manual_seed(seed)
    model = tiny().eval()
    prunery.save(model, torch.from_numpy(IMAGES), "m", classes=["a", "b", "c"])
    return model(torch.from_numpy(IMAGES)).detach().numpy()


def entries():
    return sorted(Path("cache/engine").iterdir())


def test_a_new_process_compiles_nothing_and_answers_alike(compiled):
    expected = prunery.Engine("m", 1)(IMAGES)
    np.save("images.npy", IMAGES)
    script = (
        "import numpy, prunery_runtime.engine.engine as e, prunery_runtime.engine.running.jit\n"
        "e._compile = prunery_runtime.engine.running.jit.build_module = None\n"
        "engine = e.Engine('m', 1); assert engine.classes == ('a', 'b', 'c')\n"
        "numpy.save('logits.npy', engine(numpy.load('images.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.array_equal(np.load("logits.npy"), expected)


def test_the_key_is_the_content_and_the_settings(compiled):
    prunery.Engine("m", 1), prunery.Engine("m", 1), prunery.Engine("m", 2)
    assert compiled.count("m") == 2
    state, expected = os.stat("m"), save(1)
    os.utime("m", ns=(state.st_atime_ns, state.st_mtime_ns))
    np.testing.assert_allclose(prunery.Engine("m", 1)(IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"??" + b[101:]]
)
def test_a_damaged_entry_is_compiled_again_and_replaced(compiled, damage):
    expected = prunery.Engine("m", 1)(IMAGES)
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert np.array_equal(prunery.Engine("m", 1)(IMAGES), expected)
    assert compiled == ["m", "m"]


def test_a_cache_that_cannot_be_made_costs_only_time(compiled, monkeypatch):
    monkeypatch.setenv("PRUNERY_CACHE", str(Path("m").absolute()))
    assert np.array_equal(prunery.Engine("m", 1)(IMAGES), prunery.Engine("m", 1)(IMAGES))
    assert compiled == ["m", "m"]


def test_a_folder_that_others_can_write_to_is_not_read(compiled):
    prunery.Engine("m", 1)
    assert not Path("cache/engine").stat().st_mode & 0o077
    Path("cache/engine").chmod(0o777)
    prunery.Engine("m", 1)
    assert compiled == ["m", "m"]


def test_another_user_s_entry_is_not_read(compiled, monkeypatch):
    prunery.Engine("m", 1)
    (entry,) = entries()
    assert cache.fetch(entry)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.fetch(entry) is None


def test_making_room_spares_the_user_s_own_files(compiled, monkeypatch):
    Path("cache/engine").mkdir(0o700, parents=True, exist_ok=True)
    Path("cache/engine/tensorrt.engine").write_text("mine")
    monkeypatch.setattr(cache, "_MOST_BYTES", 0)
    prunery.Engine("m", 1)
    assert [entry.name for entry in entries()] == ["tensorrt.engine"]


def test_the_entry_that_was_used_longest_ago_makes_room(compiled, monkeypatch):
    prunery.Engine("m", 1), prunery.Engine("m", 2)
    for entry in entries():
        os.utime(entry, (1, 1))
    monkeypatch.setattr(cache, "_MOST_BYTES", 2.5 * entries()[0].stat().st_size)
    prunery.Engine("m", 1), prunery.Engine("m", 3), prunery.Engine("m", 1)
    assert (len(entries()), len(compiled)) == (2, 3)
