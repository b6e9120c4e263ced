"""Helper threads that every engine of a process shares, and how many to use."""

import math
import os
import queue
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class _Helpers:
    """Unlike an executor's, these still serve while the interpreter waits for other threads."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[tuple[threading.Lock, list[Callable[[], object]]]]
        self.tasks, self.count = queue.SimpleQueue(), 0

    def serve(self) -> None:
        while True:
            claim, task = self.tasks.get()
            if claim.acquire(blocking=False):
                try:
                    task.pop()()
                finally:
                    claim.release()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


def share(work: Callable[[int], object], threads: int, keep: object = None) -> None:
    """Run `work(0)` here and offer `work(1)` and on to helpers. It must be able to finish alone,
    since they may be busy. `keep` outlives any helper that Ctrl-C leaves at work."""
    failures: list[BaseException] = []

    def helping(number: int, _kept: object = keep) -> None:
        try:
            work(number)
        except Exception as error:
            failures.append(error)

    while _helpers.count < threads - 1:
        _helpers.count += 1
        threading.Thread(target=_helpers.serve, name="prunery", daemon=True).start()
    offers = [(threading.Lock(), [partial(helping, number)]) for number in range(1, threads)]
    for offer in offers:
        _helpers.tasks.put(offer)  # type: ignore[arg-type]
    work(0)
    for claim, task in offers:
        claim.acquire()
        task.clear()
    if failures:
        raise failures[0]


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(cores or 1, _cpu_quota())))


def _cpu_quota() -> float:
    """The cores' worth of time that a container allows. Threads past it are stopped in turns."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    quotas = [math.inf]
    for _, controllers, group in (line.split(":", 2) for line in lines):
        # Version 2 names no controllers. A container may see its own group as the root.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (Path(group), *Path(group).parents):
            files = [_CGROUPS / controllers / level.relative_to("/") / name for name in names]
            if files[0].exists():
                quota, period = " ".join(file.read_text() for file in files).split()
                quotas += [int(quota) / int(period)] if quota.isdecimal() else []
    return min(quotas)
