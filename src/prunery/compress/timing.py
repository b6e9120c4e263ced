"""Timing several calls fairly on a noisy machine."""

import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import llvmlite.binding as llvm

from prunery.runs.report.noise import LEAST_ROUNDS

Name = TypeVar("Name")
TURN_SECONDS = 0.02


def interleaved_ms(calls: Mapping[Name, Callable[[], object]], seconds: float) -> dict[Name, float]:
    """Median milliseconds a call, by the wall's clock."""
    return {name: statistics.median(ms) for name, ms in rounds_ms(calls, seconds).items()}


def rounds_ms(
    calls: Mapping[Name, Callable[[], object]],
    seconds: float,
    rest: float = 0.0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Name, list[float]]:
    """Milliseconds a call in each round. They take turns, so a slow spell hits them all.

    Each turn starts with an untimed call, which refills the caches. `rest` lets the last
    call's threads stop spinning.
    """
    turns: dict[Name, list[float]] = {name: [] for name in calls}
    end, rounds = time.perf_counter() + seconds, 0
    # In a fixed order, a neighbour with a rhythm of its own can hit one call in every round.
    order = random.Random(0)
    while rounds < LEAST_ROUNDS or time.perf_counter() < end:
        rounds += 1
        for name, call in order.sample(list(calls.items()), len(calls)):
            time.sleep(rest)
            # On Windows a thread's clock moves in steps of 16 ms, so a turn starts as it moves.
            before = clock()
            call()
            while clock() == before:
                call()
            marks = [clock()]
            while marks[-1] - marks[0] < TURN_SECONDS:
                call()
                marks.append(clock())
            turns[name].append(1e3 * (marks[-1] - marks[0]) / (len(marks) - 1))
    return turns


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()} ({llvm.get_host_cpu_name()})"
