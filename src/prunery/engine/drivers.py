"""The native entry points, which walk a table of kernel calls."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from prunery.engine.calls import CALL_WORDS
from prunery.engine.codegen import I32, I64, KERNEL, POINTER, VOID, Function
from prunery.engine.target import Target

# run_images(job, arena, images, logits, count); a job is the calls' start and end, then the
# offset and bytes of the input and of the output.
# run_together(steps, end, arena, flags, thread); a step is its parts' count and table, and a part
# its calls' start and end. A step has a cache line of flags for its count, and one for each part.
SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)
FLAG_BYTES = 64
_KIND = ir.FunctionType(VOID, [POINTER] * 4 + [I64])
_FLUSH_DENORMALS = 0x8040
_SPINS_BEFORE_YIELDING = 2000


def build_drivers(module: ir.Module, target: Target) -> None:
    for name, build in (("run_images", _run_images), ("run_together", _run_together)):
        f = Function(module, target, name, _KIND)
        with _denormals_flushed(f):
            build(f, *f.function.args)
        f.ir.ret_void()


@contextmanager
def _denormals_flushed(f: Function) -> Iterator[None]:
    """Dead channels decay into denormals, which Intel's cores handle a hundred times slower."""
    if not f.target.is_x86:
        yield
        return
    cell = f.ir.alloca(I32)
    f.call("llvm.x86.sse.stmxcsr", VOID, cell)
    before = f.ir.load(cell)
    f.ir.store(f.ir.or_(before, I32(_FLUSH_DENORMALS)), cell)
    f.call("llvm.x86.sse.ldmxcsr", VOID, cell)
    yield
    f.ir.store(before, cell)
    f.call("llvm.x86.sse.ldmxcsr", VOID, cell)


def _run_calls(f: Function, bounds: Any, arena: Any) -> None:
    def one_call(call: Any) -> None:
        f.ir.call(f.load(KERNEL.as_pointer(), call), [arena, f.at(call, 8)])

    f.loop(f.load(POINTER, bounds), f.load(POINTER, bounds, 8), 8 * CALL_WORDS, one_call)


def _run_images(f: Function, job: Any, arena: Any, images: Any, logits: Any, count: Any) -> None:
    input_at, input_bytes, output_at, output_bytes = (f.load(I64, job, 8 * n) for n in range(2, 6))

    def copy(to: Any, source: Any, size: Any) -> None:
        f.call("llvm.memcpy.p0.p0.i64", VOID, to, source, size, ir.IntType(1)(0))

    def one_image(number: Any) -> None:
        copy(f.at(arena, input_at), f.at(images, f.times(number, input_bytes)), input_bytes)
        _run_calls(f, job, arena)
        copy(f.at(logits, f.times(number, output_bytes)), f.at(arena, output_at), output_bytes)

    f.loop(0, count, 1, one_image)


def _run_together(f: Function, steps: Any, end: Any, arena: Any, flags: Any, thread: Any) -> None:
    """Each thread starts at its own part and takes any that are left, so none waits for a
    thread that has not arrived."""
    b = f.ir

    def one_step(step: Any, done: Any) -> list[Any]:
        count, parts = f.load(I64, step), f.load(POINTER, step, 8)

        def try_part(turn: Any) -> None:
            part = b.urem(b.add(thread, turn), count)
            flag = f.at(done, FLAG_BYTES, f.times(part, FLAG_BYTES))

            def run_part() -> None:
                _run_calls(f, f.at(parts, f.times(part, 16)), arena)
                b.atomic_rmw("add", done, I64(1), "release")

            f.when(
                b.icmp_unsigned("==", b.atomic_rmw("xchg", flag, I64(1), "monotonic"), I64(0)),
                run_part,
            )

        f.loop(0, count, 1, try_part)
        _wait(f, done, count)
        return [f.at(done, FLAG_BYTES, f.times(count, FLAG_BYTES))]

    f.loop(steps, end, 16, one_step, [flags])


def _wait(f: Function, counter: Any, wanted: Any) -> None:
    b = f.ir
    before, check, spin, after = b.block, *(b.append_basic_block() for _ in range(3))
    b.branch(check)
    b.position_at_end(check)
    spins = b.phi(I64)
    spins.add_incoming(I64(0), before)
    b.cbranch(
        b.icmp_unsigned("==", b.load_atomic(counter, "acquire", 8, typ=I64), wanted), after, spin
    )
    b.position_at_end(spin)

    def give_way() -> None:
        f.call("sched_yield", I32)

    f.when(b.icmp_unsigned(">", spins, I64(_SPINS_BEFORE_YIELDING)), give_way)
    spins.add_incoming(b.add(spins, I64(1)), b.block)
    b.branch(check)
    b.position_at_end(after)
