"""The processor that kernels are generated for."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from prunery_runtime.engine.forks import no_fork
from prunery_runtime.errors import PruneryError

# Bytes in a cache line, and in the widest vector.
LINE = 64


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    # The most vectors in a tile of the sparse kernel; the rows and vectors of the dense one's.
    sparse_tile: int
    dense_tile: tuple[int, int]
    # Whether floats may be multiplied and added in one go, which not every processor can do.
    fuses: bool = True

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return feature in self.features.split(",")

    @functools.cached_property
    def byte_dot(self) -> str:
        """Whether its 8-bit dot products take signed or unsigned inputs, if it has any."""
        if self.has("+avx512vnni") or (self.has("+avxvnni") and self.vector_bytes < LINE):
            return "unsigned"
        return "signed" if self.has("+dotprod") and self.vector_bytes == 16 else ""

    def lanes(self, number: np.dtype) -> int:
        return self.vector_bytes // number.itemsize

    def on_host(self) -> "Target":
        """The same vectors and tiles, in instructions that this processor has."""
        host = host_targets().get(self.name) or next(iter(host_targets().values()))
        return replace(self, triple=host.triple, cpu=host.cpu, features=host.features)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_ARCHITECTURES = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}
# With all that LLVM takes them to imply, since a virtual machine may hide any one.
_AVX2 = "+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma"
_AVX512 = f"{_AVX2},+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl"
# Ice Lake runs sparse layers about 5% faster with half of the tile that suits Zen 5.
_INTEL_SPARSE_TILE = 13
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", _X86, "x86-64", _AVX512, 64, 26, (8, 3)),
        Target("avx2", _X86, "x86-64", _AVX2, 32, 12, (6, 2)),
        Target("sse2", _X86, "x86-64", "+sse2", 16, 12, (4, 2)),
        Target("neon", _ARM, "generic", "+neon", 16, 16, (6, 4)),
    )
}


@functools.cache
def host_targets() -> dict[str, Target]:
    """The instruction sets that this processor runs, best first."""
    with no_fork():
        triple = llvm.get_process_triple()
        if (architecture := triple.partition("-")[0]) not in _ARCHITECTURES:
            raise PruneryError(
                f"The engine runs on x86-64 and 64-bit Arm, not on {architecture}. "
                "`prunery export --format c` writes a model for any processor."
            )
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    runnable = {}
    for name, target in TARGETS.items():
        wanted = [feature[1:] for feature in target.features.split(",")]
        if target.triple != _ARCHITECTURES[architecture]:
            continue
        if not target.is_x86 or all(features.get(feature) for feature in wanted):
            runnable[name] = replace(target, triple=triple)
    # Only the best may use everything that the host has, and its scheduling model.
    best = next(iter(runnable))
    # The last word wins, and a feature turns on those that it implies, as VAES does AVX2.
    lacking_last = sorted(features.flatten().split(","), key=lambda each: each.startswith("-"))
    tuned: dict = {"cpu": cpu, "features": ",".join(lacking_last)}
    if best == "avx512" and not cpu.startswith("znver"):
        tuned["sparse_tile"] = _INTEL_SPARSE_TILE
    return runnable | {best: replace(runnable[best], **tuned)}


@functools.cache
def level_one_cache() -> int:
    """Bytes of L1 data cache in a core; where Linux does not say, the usual 32 KiB."""
    size = Path("/sys/devices/system/cpu/cpu0/cache/index0/size")
    return 1024 * int(size.read_text().strip().removesuffix("K") if size.exists() else 32)
