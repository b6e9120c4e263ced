"""Telling that a batch is too large for memory: beforehand where that can be, else afterwards."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from prunery.errors import PruneryError
from prunery.models.working_copy import copy_of
from prunery.training.feed import Feed

# Only CUDA's own allocator has an exception type for it.
_SIGNS = ("allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED", "bad_alloc")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


def batch_too_large(feed: Feed, figures: str = "") -> PruneryError:
    return PruneryError(
        f"A batch of {feed.rank_batch * feed.hardware.ranks} images does not fit in the memory of "
        f"{feed.hardware.device}{figures}. Give the same command with a smaller --batch-size."
    )


def check_batch_fits(model: nn.Module, feed: Feed) -> None:
    """Linux grants more memory than it has, and then kills the process without a word."""
    if feed.hardware.device.type != "cpu":
        return
    model = copy_of(model).eval()
    # What backward needs is a lower bound. A second image leaves out the weights' share.
    one, limit = _bytes_kept_for_backward(model, feed, 1), memory_limit()
    if one * feed.rank_batch <= limit:
        return
    needed = (_bytes_kept_for_backward(model, feed, 2) - one) * feed.rank_batch
    if needed > limit:
        raise batch_too_large(feed, f": it needs over {needed / 1e9:.1f} GB of {limit / 1e9:.1f}")


def memory_limit() -> float:
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


def _bytes_kept_for_backward(model: nn.Module, feed: Feed, images: int) -> int:
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0))
    with feed.hardware.autocast(), hooks:
        model(feed.normalise(torch.zeros(images, *feed.data.shape)))
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
