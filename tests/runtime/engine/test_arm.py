"""The engine's own Arm code, under QEMU."""

from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import prunery
from prunery.export.portable.c_builder import literal
from prunery_runtime.engine.kernels.builder import F32, POINTER, argument_kinds
from prunery_runtime.engine.lowering.operations import lower
from prunery_runtime.engine.planning.program import plan
from prunery_runtime.engine.running import jit
from prunery_runtime.engine.target import TARGETS
from prunery_runtime.graph.model_file import read_model
from tests.export.building import output_of
from tests.runtime.engine.cases import depthwise_file

MAIN = """
#include <stdint.h>
#include <stdio.h>
static char tables[%(tables)d + 64], arena[%(arena)d];
#define CALL(name, ...) { void name(char *, int64_t *); name(arena, (int64_t[]){__VA_ARGS__}); }
int main(void) {
    if (!fread(tables, %(tables)d, 1, stdin) || !fread(arena + %(input)s, 1, stdin)) return 1;
    %(calls)s
    return !fwrite(arena + %(output)s, 1, stdout);
}
"""


def word(value, kind):
    if kind == F32:
        return str(np.float32(value).view(np.int32))
    return "(int64_t)tables + " * (kind == POINTER) + literal(value, kind)


@pytest.mark.parametrize(("seed", "features"), [(1, "+neon,+dotprod"), (3, "+neon")])
def test_arm_gives_this_processor_s_bits(seed, features):
    path, images = depthwise_file(seed)
    saved, target = read_model(path, keep_sparse=True), replace(TARGETS["neon"], features=features)
    program = plan(lower(saved.graph, saved.ranges), target, 1)
    kernels, calls = program.kernels(), []
    for call in (call for (part,) in program.tiled(program.target) for call in part):
        words = (word(call.arguments[n], kind) for n, kind in argument_kinds(call.kernel).items())
        calls.append(f"CALL(kernel{kernels.index(call.kernel)}, {', '.join(words)})")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, codemodel="small"
    )
    code = machine.emit_assembly(jit.build_module(kernels, program.target, with_drivers=False))
    assert ("sdot" in code) == ("dotprod" in features)
    Path("kernels.s").write_text(code)
    ends = {"input": program.input, "output": program.output}
    facts = {name: f"{end.start}, {end.stop - end.start}" for name, end in ends.items()}
    facts |= {
        "tables": len(program.tables),
        "arena": program.arena_bytes,
        "calls": "\n".join(calls),
    }
    Path("main.c").write_text(MAIN % facts)
    output_of("aarch64-linux-gnu-gcc -static -march=armv8.2-a+dotprod main.c kernels.s".split())
    logits = output_of(["qemu-aarch64", "./a.out"], program.tables.tobytes() + images[0].tobytes())
    assert np.array_equal(np.frombuffer(logits, np.float32), prunery.Engine(path, 1)(images)[0])
