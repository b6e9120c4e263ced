"""A plan compiled: kernels, tables and a memory plan. It never changes, so threads share it."""

import time

import numpy as np

from prunery.allocator import return_freed_memory
from prunery.engine import jit
from prunery.engine.calls import CALL_WORDS
from prunery.engine.drivers import FLAG_BYTES, SIGNATURE
from prunery.engine.matrices import DenseMatrix
from prunery.engine.memory import plan_memory
from prunery.engine.schedule import schedule, work
from prunery.engine.steps import Plan, Step, Sums
from prunery.engine.target import Target


class Program:
    def __init__(self, plan: Plan, target: Target, threads: int) -> None:
        assert plan.inputs is not None
        self.memory = plan_memory(plan)
        self.work = sum(work(step, target) for step in plan.steps)
        self.labels = [_label(step) for step in plan.steps]
        self.input = self._floats(plan.inputs)
        self.output = self._floats(plan.steps[-1])
        # Popping lets each step's weights go as soon as its tables are made.
        steps = [schedule(plan.steps.pop(0), self.memory, target, threads) for _ in self.labels]
        # The weights leave holes between the tables, as large again.
        return_freed_memory()
        parts = [part for step in steps for part in step]
        self.calls = [call for part in parts for call in part]
        code = jit.addresses((call.kernel for call in self.calls), target)
        self._run_images, self._run_together = (SIGNATURE(code[name]) for name in jit.DRIVERS)

        self._calls = np.array([call.words(code[call.kernel]) for call in self.calls], np.int64)
        edges = self._calls.ctypes.data + 8 * CALL_WORDS * np.cumsum([0, *map(len, parts)])
        self._parts = np.stack([edges[:-1], edges[1:]], axis=1)
        first_parts = np.cumsum([0, *map(len, steps)])
        tables = self._parts.ctypes.data + 16 * first_parts[:-1]
        self._steps = np.stack([np.diff(first_parts), tables], axis=1)
        self._step_edges = edges[first_parts]
        ends = [
            (4 * each.start, 4 * (each.stop - each.start)) for each in (self.input, self.output)
        ]
        self._job = np.array([edges[0], edges[-1], *ends[0], *ends[1]], np.int64)
        self._job_address = self._job.ctypes.data

    def _floats(self, step: Step) -> slice:
        start = int(self.memory.address[step.out[0]])
        return slice(start, start + len(step.out) * step.geometry.length)

    def run_images(self, arena: np.ndarray, images: np.ndarray, logits: np.ndarray) -> None:
        """One native call for a whole contiguous batch, on this thread."""
        self._run_images(
            self._job_address,
            arena.ctypes.data,
            images.ctypes.data,
            logits.ctypes.data,
            len(images),
        )

    def new_flags(self) -> np.ndarray:
        return np.zeros((len(self._steps) + len(self._parts)) * FLAG_BYTES // 8, np.int64)

    def run_together(self, arena: np.ndarray, flags: np.ndarray, thread: int) -> None:
        """Help with the image in `arena`, and return when it is done."""
        steps = self._steps.ctypes.data
        self._run_together(
            steps, steps + self._steps.nbytes, arena.ctypes.data, flags.ctypes.data, thread
        )

    def time_steps(self, arena: np.ndarray) -> list[float]:
        """Seconds for each step, on the image in `arena`."""
        job, address, seconds = np.zeros(6, np.int64), arena.ctypes.data, []
        job_address = job.ctypes.data
        for job[0], job[1] in zip(self._step_edges[:-1], self._step_edges[1:], strict=True):
            started = time.perf_counter()
            self._run_images(job_address, address, address, address, 1)
            seconds.append(time.perf_counter() - started)
        return seconds


def _label(step: Step) -> dict[str, str | int]:
    kernel, macs = type(step).__name__.lower(), 0
    if isinstance(step, Sums):
        kernel = "dense" if isinstance(step.matrix, DenseMatrix) else "sparse"
        macs = step.matrix.values.size * step.geometry.height * step.geometry.width
    return {"layer": step.name, "kernel": kernel, "channels": len(step.out), "macs": macs}
