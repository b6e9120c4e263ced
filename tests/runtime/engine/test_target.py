"""Which instructions a host is taken to have."""

import re

import llvmlite.binding as llvm
import pytest

import prunery
from prunery_runtime.engine.kernels.activation import Activation
from prunery_runtime.engine.kernels.builder import I16
from prunery_runtime.engine.kernels.sums import SumsKernel
from prunery_runtime.engine.target import host_targets
from tests.runtime.engine.cases import assembly

ZEN = "sse2 sse3 ssse3 sse4.1 sse4.2 avx avx2 fma f16c vaes avx512f avx512bw avx512dq avx512vl"


def targets_of(monkeypatch, triple, hidden=""):
    features = llvm.targets.FeatureMap({each: each != hidden for each in ZEN.split()})
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "znver4")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    return host_targets.__wrapped__()


@pytest.mark.parametrize(
    ("hidden", "best", "absent"),
    [("avx512f", "avx2", "zmm"), ("avx2", "sse2", "vpbroadcast"), ("avx", "sse2", r"\sv\w+\s.*mm")],
)
def test_a_hidden_feature_is_not_used_though_another_implies_it(monkeypatch, hidden, best, absent):
    target, *_ = targets_of(monkeypatch, "x86_64-unknown-linux-gnu", hidden).values()
    assert target.name == best
    kernel = SumsKernel(I16, 1, 2, 1, Activation(I16, None, False))
    assert not re.search(absent, assembly([kernel], target))


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin24.0.0"])
def test_64_bit_arm_gets_neon(monkeypatch, triple):
    assert list(targets_of(monkeypatch, triple)) == ["neon"]


@pytest.mark.parametrize("name", ["riscv64", "powerpc64le", "i686", "armv7l", "aarch64_be"])
def test_another_processor_is_refused(monkeypatch, name):
    with pytest.raises(prunery.PruneryError, match=f"not on {name}.*--format c"):
        targets_of(monkeypatch, f"{name}-unknown-linux-gnu")
