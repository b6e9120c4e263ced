"""A program at home in this process: its kernels compiled, and its offsets made addresses."""

import contextlib
import mmap
import time
from dataclasses import replace

import numpy as np

from prunery_runtime.engine.forks import no_fork
from prunery_runtime.engine.kernels.builder import F32, POINTER, Kernel, argument_kinds
from prunery_runtime.engine.planning.calls import Call, aligned_bytes, records
from prunery_runtime.engine.planning.program import Program
from prunery_runtime.engine.running import jit
from prunery_runtime.engine.running.drivers import CALL, DRIVERS, JOB, SIGNATURE, SPAN
from prunery_runtime.engine.running.threads import share
from prunery_runtime.engine.target import LINE


def new_arena(size: int) -> np.ndarray:
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE") and size > 1 << 20:
        # A tile touches a page for each input plane, which overflows the TLB.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class LoadedProgram:
    """Threads share it. Each image under way needs an arena of its own.

    `functions` are those that an earlier process compiled for the program, on a like processor.
    """

    @no_fork()
    def __init__(
        self, program: Program, functions: dict[Kernel | str, jit.Function] | None = None
    ) -> None:
        if (tables := program.tables).ctypes.data % LINE:
            program = replace(program, tables=aligned_bytes(len(tables)))
            program.tables[:] = tables
        self.program = program
        host = program.target.on_host()
        self.functions = functions or jit.compiled(program.kernels(), host)
        code = {each: jit.address(function, host) for each, function in self.functions.items()}
        self._run_images, self._run_together = (SIGNATURE(code[name]) for name in DRIVERS)
        steps = program.tiled(program.target)
        parts, self._call_counts = [p for s in steps for p in s], [sum(map(len, s)) for s in steps]
        calls = [call for part in parts for call in part]
        self._calls = records(CALL, len(calls), kernel=[code[call.kernel] for call in calls])
        for words, call in zip(self._calls["arguments"], calls, strict=True):
            words[: len(call.arguments)] = self._words(call)
        self._parts = _spans(self._calls, list(map(len, parts)))
        self._steps = _spans(self._parts, list(map(len, steps)))
        ends = [(end.start, end.stop - end.start) for end in (program.input, program.output)]
        front, first = sum(self._call_counts[: program.front]), self._calls.ctypes.data
        whole = (first, len(calls), *ends[0], *ends[1])
        rest = (first + front * CALL.itemsize, len(calls) - front, 0, 0, *ends[1])
        self._jobs = np.array([whole, (first, front, *ends[0], 0, 0), rest], JOB)
        self._whole, self._front, self._rest = (self._jobs[n:].ctypes.data for n in range(3))
        self._idle_arenas: list[np.ndarray] = []

    def __reduce__(self) -> tuple[type, tuple[Program]]:
        return LoadedProgram, (self.program,)

    def _words(self, call: Call) -> list[float]:
        words, tables = [], self.program.tables.ctypes.data
        for name, kind in argument_kinds(call.kernel).items():
            value = call.arguments[name] + (tables if kind == POINTER else 0)
            words.append(int(F32.type(value).view(np.int32)) if kind == F32 else value)
        return words

    def _take_arena(self) -> np.ndarray:
        try:
            return self._idle_arenas.pop()
        except IndexError:
            return new_arena(self.program.arena_bytes)

    def run_images(self, images: np.ndarray, logits: np.ndarray) -> None:
        """One native call for a contiguous batch, on this thread."""
        arena = self._take_arena()
        addresses = arena.ctypes.data, images.ctypes.data, logits.ctypes.data
        self._run_images(self._whole, *addresses, len(images))
        self._idle_arenas.append(arena)

    def run_stack(self, images: np.ndarray, logits: np.ndarray) -> None:
        """Up to the program's own number of images, on this thread."""
        arena, together = self._take_arena(), np.empty((logits[0].size, self.program.images), F32)
        address, out = arena.ctypes.data, together.ctypes.data
        for number, image in enumerate(images):
            arena[:4].view(np.int32)[0] = number
            self._run_images(self._front, address, image.ctypes.data, out, 1)
        self._run_images(self._rest, address, address, out, 1)
        logits[:] = together.T[: len(images)].reshape(logits.shape)
        self._idle_arenas.append(arena)

    def run_together(self, image: np.ndarray, logits: np.ndarray, threads: int) -> None:
        """One image, with each step shared among threads."""
        arena, steps = self._take_arena(), self._steps.ctypes.data
        flags = aligned_bytes((len(self._steps) + len(self._parts)) * LINE)
        arena[self.program.input].view(F32)[:] = image.ravel()
        arguments = steps, steps + self._steps.nbytes, arena.ctypes.data, flags.ctypes.data
        share(lambda thread: self._run_together(*arguments, thread), threads, keep=(arena, flags))
        logits.ravel()[:] = arena[self.program.output].view(F32)
        self._idle_arenas.append(arena)

    def time_steps(self, image: np.ndarray) -> list[float]:
        """Seconds for each step, on this thread."""
        arena, job, seconds = self._take_arena(), np.zeros(1, JOB), []
        arena[self.program.input].view(F32)[:] = image.ravel()
        arguments = job.ctypes.data, *[arena.ctypes.data] * 3, 1
        for span in _spans(self._calls, self._call_counts):
            job["first"], job["count"] = span
            started = time.perf_counter()
            self._run_images(*arguments)
            seconds.append(time.perf_counter() - started)
        self._idle_arenas.append(arena)
        return seconds


def _spans(table: np.ndarray, counts: list[int]) -> np.ndarray:
    firsts = table.ctypes.data + table.itemsize * (np.cumsum(counts) - counts)
    return records(SPAN, len(counts), first=firsts, count=counts)
