"""Telling that a batch is too large for memory: beforehand where that can be, else afterwards."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from prunery.data.dataset import Data
from prunery.importers.models.working_copy import copy_of
from prunery.train.hardware import Hardware
from prunery_runtime.errors import PruneryError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def batch_too_large(hardware: Hardware, rank_batch: int, figures: str = "") -> PruneryError:
    return PruneryError(
        f"A batch of {rank_batch * hardware.ranks} images does not fit in memory on "
        f"{hardware.device}{figures}. Give the same command with a smaller --batch-size."
    )


def check_batch_fits(hardware: Hardware, batch_size: int, model: nn.Module, data: Data) -> None:
    """Linux grants more memory than it has, and then kills the process without a word."""
    images, limit = min(batch_size, len(data.train)) // hardware.ranks, memory_limit()
    if hardware.device.type != "cpu" or not images:
        return
    needed = 0
    # A model that cannot run is refused by the checks that follow, with the cause.
    with suppress(Exception), hardware.autocast():
        trial = copy_of(model).eval().requires_grad_()
        # What backward needs is a lower bound. A second image leaves out the weights' share.
        one = _bytes_kept_for_backward(trial, 1, *data.shape)
        if one * images > limit:
            needed = (_bytes_kept_for_backward(trial, 2, *data.shape) - one) * images
    if needed > limit:
        figures = f": it needs over {needed / 1e9:.1f} GB, and there are {limit / 1e9:.1f}"
        raise batch_too_large(hardware, images, figures)


def memory_limit() -> float:
    limits = [float("inf")]
    with suppress(ImportError):
        import resource

        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    # Where there is no limit, some say -1.
    return min(limit for limit in limits if limit > 0)


def _bytes_kept_for_backward(model: nn.Module, *shape: int) -> int:
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0))
    with hooks:
        model(torch.zeros(shape))
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
