import ctypes
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery.export.destination import write_files
from prunery.export.portable.c_export import c_export
from prunery.export.portable.program import Portable
from prunery.importers.models.build import build_model
from prunery_runtime.engine.lowering.steps import Sums
from prunery_runtime.engine.running.jit import target_machine
from prunery_runtime.engine.target import host_targets
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model
from tests.export.building import (
    PLAIN,
    SANITISED,
    assert_is_engines,
    check_c,
    output_of,
    run_c,
    write_c,
)
from tests.export.cases import (
    HOSTILE,
    classifier_file,
    every_packing_file,
    random_file,
    transformer_file,
)
from tests.helpers import lived_in
from tests.runtime.engine.cases import depthwise_file, saved_as_int16

pytestmark = pytest.mark.filterwarnings("ignore:Using padding")
FOR_CORTEX_M4 = "arm-none-eabi-gcc -O2 -mcpu=cortex-m4 -mfloat-abi=hard"
NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
COMPILERS = [
    f"gcc -std=c99 {PLAIN} {SANITISED}",
    f"gcc -std=c99 -O2 {NATIVE}",
    f"clang -std=c99 {SANITISED}",
    f"g++ -O2 {PLAIN}",
    f"clang++ -x c++ -O1 {NATIVE}",
    "g++",
    f"clang -std=c99 -O1 {PLAIN}",
]


@pytest.mark.parametrize("seed", range(len(COMPILERS)))
def test_random_graphs_give_the_engines_logits(seed):
    check_c(*random_file(seed), COMPILERS[seed])


@pytest.mark.parametrize(
    ("seed", "compiler"), [(1, COMPILERS[0]), (2, f"gcc -O1 {NATIVE}"), (3, "clang")]
)
def test_depthwise_nets_give_the_engines_logits(seed, compiler):
    check_c(*depthwise_file(seed), compiler)


@pytest.mark.parametrize(("quantize", "compiler"), [("int16", COMPILERS[0]), ("none", "gcc -O1")])
def test_a_transformer_gives_the_engines_logits(quantize, compiler):
    check_c(*transformer_file(quantize), compiler)


def test_packed_tables_unpack_to_the_same_bits():
    path, images = every_packing_file()
    portable = Portable(read_model(path, keep_sparse=True))
    coded = [step.pieces[-2:] for step in portable.packed if len(step.pieces) == 4]
    assert any(isinstance(step, Sums) and step.seam for step in portable.lowered.steps)
    assert {0, 255} <= set(b"".join(gaps for gaps, _ in coded))
    assert any(len(codes) == 2 * len(gaps) for gaps, codes in coded)
    check_c(path, images, COMPILERS[0])


def compiled_for_msp430():
    """Its int and its addresses have 16 bits. It has no C library here."""
    Path("math.h").write_text("#define isfinite __builtin_isfinite\nfloat sqrtf(float);\n")
    Path("string.h").touch()
    flags = "-target msp430-freestanding -O0 -g0 -I. -fno-sanitize=all -fno-stack-protector"
    words = f"-m ziglang cc {flags} -S -emit-llvm c/model.c -o model.ll".split()
    return subprocess.run([sys.executable, *words], capture_output=True, text=True)


@pytest.mark.parametrize("quantize", ["int16", "none"])
def test_a_16_bit_int_gives_the_engines_logits(quantize):
    """LLVM's text keeps the widths that the compiler chose, and runs on any processor."""
    path, images = transformer_file(quantize)
    write_c(path)
    done = compiled_for_msp430()
    assert not done.returncode, done.stderr
    text = Path("model.ll").read_text()
    text = re.sub(r"^(target|attributes|!).*| #\d+|, ![\w.]+ !\d+", "", text, flags=re.M)
    machine = target_machine(next(iter(host_targets().values())))
    code = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    code.finalize_object()
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code.get_function_address("model_run"))
    arena, logits = np.zeros(1 << 15, np.uint8), np.zeros(3, np.float32)
    run(images.ctypes.data, logits.ctypes.data, arena.ctypes.data)
    assert_is_engines(logits, path, images[:1])


def test_a_model_past_16_bit_addresses_does_not_compile():
    write_c(prunery.save(nn.Conv2d(3, 2, 1), torch.randn(1, 3, 64, 64), "m"))
    assert "too large for this processor" in compiled_for_msp430().stderr


PREDICTOR = """
#include <stdio.h>
#include "c/model.h"
#include "other/model.h"
static char arena[MODEL_ARENA_BYTES + KERNEL_ARENA_BYTES] __attribute__((aligned(64)));
int main(void) {
    uint8_t pixels[MODEL_HEIGHT * MODEL_WIDTH * MODEL_CHANNELS];
    float chances[MODEL_CLASSES];
    while (fread(pixels, sizeof pixels, 1, stdin)) {
        int best = model_predict(pixels, chances, arena), other = kernel_predict(pixels, 0, arena);
        printf("%s|%s|%f|", model_classes[best], kernel_classes[other], chances[best]);
    }
    return 0;
}
"""


@pytest.mark.parametrize("ending", [(5,), (5, nn.Softmax(1)), (1,), (1, nn.Sigmoid())], ids=str)
def test_two_models_in_one_program_predict_as_the_engine_does(ending):
    write_c(classifier_file(*ending))
    write_c(classifier_file(5, path="second"), "other", "kernel")
    pictures = np.random.default_rng(0).integers(0, 256, (60, 4, 6, 3), np.uint8)
    printed = run_c(
        f"gcc -std=c99 {PLAIN}", PREDICTOR, pictures.tobytes(), "c/model.c other/model.c"
    )
    words = printed.decode().split("|")[:-1]
    first, second = (prunery.Engine(path, 1).predict(pictures) for path in ("m", "second"))
    assert words[::3] == [each.label for each in first]
    assert words[1::3] == [each.label for each in second]
    assert set(words) >= set(HOSTILE)
    np.testing.assert_allclose(np.float32(words[2::3]), [e.probability for e in first], atol=1e-5)


@pytest.mark.parametrize("name", ["", "9a", "a-b", "a\n", "_a", "é", 'a"; int b', "a */"])
def test_a_name_must_be_a_c_name(name):
    with pytest.raises(prunery.PruneryError, match="not a C name"):
        c_export(read_model(classifier_file(2)), name)


def test_a_name_whose_macros_the_c_library_has_is_refused():
    macros = output_of("g++ -x c++ -dM -E -include stdint.h -include limits.h -".split()).decode()
    names, model = re.findall(r" ([A-Z]\w*)_WIDTH ", macros), read_model(classifier_file(2))
    for name in ["int16", *names]:
        with pytest.raises(prunery.PruneryError, match="redefine"):
            c_export(model, name.lower())


def test_predict_names_no_class_when_the_outputs_are_not_finite():
    graph = Graph([2, 1, 1])
    graph.activation(0, "reciprocal")
    write_model(ModelFile(graph, preprocess=prunery.Preprocess(0, 1)), "m")
    write_c("m")
    main = """
    #include <stdio.h>
    #include "c/model.h"
    static char arena[MODEL_ARENA_BYTES] __attribute__((aligned(64)));
    static const uint8_t sound[] = {9, 3}, infinite[] = {0, 3};
    int main(void) {
        printf("%d ", model_predict(sound, 0, arena));
        printf("%d", model_predict(infinite, 0, arena));
    }
    """
    assert run_c(f"g++ {PLAIN}", main) == b"1 -1"


def test_a_small_resnet_20_fits_a_microcontroller():
    images = torch.randn(2, 3, 32, 32)
    model = prunery.prune_weights(build_model("resnet20", 10, (3, 32, 32)), 0.94, floor=400)
    export = c_export(read_model(saved_as_int16(lived_in(model, images), images), keep_sparse=True))
    flash = export.table_bytes + export.code_bytes
    assert flash < 64_000 and export.arena_bytes < 96_000
    assert not re.search(rb"alloc|thread", export.files["model.c"])
    write_files(Path("c"), export.files)
    if shutil.which("arm-none-eabi-gcc"):
        output_of(f"{FOR_CORTEX_M4} -Wall -Wextra -Werror -c c/model.c".split())
        in_flash, *in_ram = map(int, output_of(["arm-none-eabi-size", "model.o"]).split()[6:9])
        assert flash == pytest.approx(in_flash, rel=0.05) and in_ram == [0, 0]
