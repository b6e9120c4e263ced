"""The device, the precision, and this process's place among DDP ranks."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from prunery.runs.settings.run import RunSettings
from prunery_runtime.allocator import keep_freed_memory
from prunery_runtime.errors import PruneryError

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool = False
    compile: bool = False
    cuda_graph: bool = False
    rank: int = 0
    ranks: int = 1

    @property
    def leads(self) -> bool:
        """Only the first rank writes and prints."""
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        # A CUDA graph cannot hold autocast's cache of converted weights.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.ranks > 1:
            distributed.all_reduce(tensor)
        return tensor

    def from_leader(self, value: T) -> T:
        """The first rank's value. Every rank waits here for it."""
        box: list[Any] = [value]
        if self.ranks > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def share_buffers(self, model: torch.nn.Module) -> None:
        for buffer in model.buffers() if self.ranks > 1 else ():
            distributed.broadcast(buffer, 0)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN also claims bf16 on plain AVX-512, where it emulates it at half the speed.
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def faster_precision(hardware: Hardware, settings: RunSettings) -> Hardware:
    """On a CPU, depthwise nets take up to twice as long in bf16."""
    slower = hardware.device.type == "cpu" and settings.start.has_depthwise
    return replace(hardware, bf16=False) if slower and settings.precision == "auto" else hardware


@contextmanager
def true_float32() -> Iterator[None]:
    """cuDNN rounds a convolution's inputs to TF32 by default, and callers may ask that of more."""
    backends: Any = torch.backends
    switches = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
    before = [each.fp32_precision for each in switches]
    try:
        for each in switches:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in zip(switches, before, strict=True):
            each.fp32_precision = precision


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise PruneryError(f"--device is cpu, cuda, cuda:N or auto, not {name!r}.")
    own = int(os.environ.get("LOCAL_RANK", 0))
    index = int(number or own)
    if int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", 1))) > 1:
        if index not in (0, own):
            raise PruneryError(
                f"--device {name} would put every rank on one card. Give --device cuda, and "
                "choose the cards with CUDA_VISIBLE_DEVICES."
            )
        index = own
    if index >= torch.cuda.device_count():
        raise PruneryError(f"--device {name}: torch sees {torch.cuda.device_count()} GPU(s).")
    return torch.device("cuda", index)


@contextmanager
def open_hardware(settings: RunSettings) -> Iterator[Hardware]:
    """Join torchrun's process group if there is one. The caller's random state is restored."""
    device = choose_device(settings.device)
    on_gpu = device.type == "cuda"
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if settings.cuda_graph and (not on_gpu or ranks > 1):
        raise PruneryError("--cuda-graph needs a GPU, and a single rank.")
    if on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    else:
        keep_freed_memory()
    joins = ranks > 1 and not distributed.is_initialized()
    if joins:
        join_ranks("nccl" if on_gpu else "gloo")
    bf16 = has_bf16(device) if settings.precision == "auto" else settings.precision == "bf16"
    rank = distributed.get_rank() if ranks > 1 else 0
    # Weight decay drives dead channels into denormals, which many CPUs handle very slowly.
    torch.set_flush_denormal(True)
    try:
        with torch.random.fork_rng([device] if on_gpu else []):
            yield Hardware(device, bf16, settings.compile, settings.cuda_graph, rank, ranks)
    finally:
        torch.set_flush_denormal(False)
        if joins:
            distributed.destroy_process_group()


def join_ranks(backend: str) -> None:
    # An optimiser would import this later, and its default arguments would then keep the group
    # alive for good. Gloo's threads abort the process if they wake while Python ends.
    importlib.import_module("torch.distributed.nn.functional")
    # In torch 2.9, Gloo greets on the standard output, which `--json` needs to itself.
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        distributed.init_process_group(backend)
    finally:
        os.dup2(output, 1)
        os.close(output)
