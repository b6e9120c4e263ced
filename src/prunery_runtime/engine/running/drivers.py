"""The native entry points, which walk a table of kernel calls."""

import ctypes
from collections.abc import Callable
from functools import partial

import numpy as np

from prunery_runtime.engine.kernels.builder import I32, INDEX, POINTER, Value, Values
from prunery_runtime.engine.running.llvm_builder import LlvmBuilder, typed
from prunery_runtime.engine.target import LINE

# Each argument of a call has eight bytes, whatever its kind.
CALL = np.dtype([("kernel", POINTER), ("arguments", INDEX, (12,))])
# A run of a step's parts, or of a part's calls.
SPAN = np.dtype([("first", POINTER), ("count", INDEX)])
_ENDS = ("input", "input_bytes", "output", "output_bytes")
JOB = np.dtype([*SPAN.descr, *((name, INDEX) for name in _ENDS)])
SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)
_FLUSH_DENORMALS = 0x8040
_SPINS_BEFORE_YIELDING = 2000


def _run_calls(f: LlvmBuilder, span: Value, arena: Value) -> None:
    def one_call(call: Value) -> None:
        operands = typed(arena, call + POINTER.itemsize)
        f.lines.append(f"call void {call[CALL, 'kernel'].text}({operands})")

    first = span[SPAN, "first"]
    f.loop(first, first + span[SPAN, "count"] * CALL.itemsize, CALL.itemsize, one_call)


def _run_images(
    f: LlvmBuilder, job: Value, arena: Value, images: Value, logits: Value, count: Value
) -> None:
    input_at, input_bytes, output_at, output_bytes = (job[JOB, name] for name in _ENDS)

    def one_image(number: Value) -> None:
        f.call("memcpy", arena + input_at, images + number * input_bytes, input_bytes)
        _run_calls(f, job, arena)
        f.call("memcpy", logits + number * output_bytes, arena + output_at, output_bytes)

    f.loop(0, count, 1, one_image)


def _run_together(
    f: LlvmBuilder, steps: Value, end: Value, arena: Value, flags: Value, thread: Value
) -> None:
    """Each thread starts at its own part and takes any that are left, so none waits for a thread
    that has not arrived. A step has a cache line of `flags` for its count, and one a part."""

    def one_step(step: Value, done: Value) -> Values:
        parts, count = step[SPAN, "first"], step[SPAN, "count"]

        def try_part(turn: Value) -> None:
            part = f.apply("urem", thread + turn, count)
            flag = done + (part + 1) * LINE

            def run_part() -> None:
                _run_calls(f, parts + part * SPAN.itemsize, arena)
                f.emit(f"atomicrmw add {typed(done)}, i64 1 release", INDEX)

            f.when(f.emit(f"atomicrmw xchg {typed(flag)}, i64 1 monotonic", INDEX) - 1, run_part)

        f.loop(0, count, 1, try_part)
        _wait(f, done, count)
        return [done + (count + 1) * LINE]

    f.loop(steps, end, SPAN.itemsize, one_step, [flags])


def _wait(f: LlvmBuilder, counter: Value, wanted: Value) -> None:
    give_way = "SwitchToThread" if "windows" in f.target.triple else "sched_yield"
    after = f.new_label()

    def spin(spins: Value) -> None:
        waiting = f.new_label()
        reached = f.emit(f"load atomic i64, {typed(counter)} acquire, align 8", INDEX)
        f.branch("eq", reached, wanted, after, waiting)
        f.begin_block(waiting)
        f.when((spins - _SPINS_BEFORE_YIELDING).at_least(0), lambda: f.call(give_way))

    f.loop(0, f.constant(2**63 - 1, INDEX), 1, spin)
    f.lines.append(f"br label %{after}")
    f.begin_block(after)


def _without_denormals(f: LlvmBuilder, driver: Callable[..., None], *parameters: Value) -> None:
    """Dead channels decay into denormals, which Intel's cores handle a hundred times slower."""
    cell = f.emit("alloca i32", POINTER)
    f.call("llvm.x86.sse.stmxcsr", cell)
    before = f.load(cell, I32)
    f.store(f.apply("or", before, _FLUSH_DENORMALS), cell)
    f.call("llvm.x86.sse.ldmxcsr", cell)
    driver(f, *parameters)
    f.store(before, cell)
    f.call("llvm.x86.sse.ldmxcsr", cell)


DRIVERS: dict[str, Callable[..., None]] = {"run_images": _run_images, "run_together": _run_together}


def define_drivers(f: LlvmBuilder) -> None:
    for name, driver in DRIVERS.items():
        body = partial(_without_denormals, f, driver) if f.target.is_x86 else partial(driver, f)
        f.define(name, [POINTER] * 4 + [INDEX], body)
