"""C exports under QEMU: on 64-bit Arm, and on a Cortex-M4 with their flash, RAM and instructions.

python benchmarks/microcontroller.py MODEL...

From Debian it needs qemu-user, qemu-system-arm, gcc-aarch64-linux-gnu, gcc-arm-none-eabi and
libnewlib-arm-none-eabi.
"""

import argparse
import contextlib
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import prunery
from prunery.export.destination import write_files
from prunery.export.portable.c_export import c_export
from prunery_runtime.graph.model_file import read_model

STRICT = "-std=c99 -O2 -Wall -Wextra -Werror model.c main.c -lm"
CORTEX_M4 = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -nostartfiles -T link.ld"
ON_LINUX = """
#include <stdio.h>
#include "model.h"
static float image[MODEL_CHANNELS * MODEL_HEIGHT * MODEL_WIDTH], logits[MODEL_OUTPUTS];
static char arena[MODEL_ARENA_BYTES] __attribute__((aligned(64)));
int main(void) {
    if (!fread(image, sizeof image, 1, stdin)) return 1;
    model_run(image, logits, arena);
    return !fwrite(logits, sizeof logits, 1, stdout);
}
"""
LINKER_SCRIPT = """
ENTRY(reset)
SECTIONS {
    .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
    .bss 0x20000000 : { *(.bss*) }
}
"""
# With -icount the board's timer runs by instructions, and a loop of known length gives its rate.
FIRMWARE = """
#include "model.h"
#define TIMER ((volatile uint32_t *)0x40000000)
#define IMAGE ((const float *)0x21000000)
#define STACK_TOP ((volatile uint32_t *)0x20400000)
static char arena[MODEL_ARENA_BYTES] __attribute__((aligned(64)));
static union { float value[MODEL_OUTPUTS]; uint32_t bits[MODEL_OUTPUTS]; } logits;
static void ask_host(int request, const void *argument) {
    register int r0 __asm__("r0") = request;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}
static void print(uint32_t number) {
    char text[10] = "         ";
    for (int n = 7; n >= 0; n--, number >>= 4) text[n] = "0123456789abcdef"[number & 15];
    ask_host(4, text);
}
void reset(void) {
    *(volatile uint32_t *)0xE000ED88 = 15 << 20;
    __asm__ volatile("dsb; isb");
    TIMER[2] = TIMER[1] = ~0u, TIMER[0] = 1;
    uint32_t turns = 1000000, start = TIMER[1];
    __asm__ volatile("1: subs %0, #1; bne 1b" : "+r"(turns) : : "cc");
    uint32_t looped = TIMER[1];
    model_run(IMAGE, logits.value, arena);
    uint32_t ran = TIMER[1], depth = 4096;
    while (!STACK_TOP[-(int)depth]) depth--;
    print(start - looped), print(looped - ran), print(4 * depth);
    for (int n = 0; n < MODEL_OUTPUTS; n++) print(logits.bits[n]);
    ask_host(0x18, (void *)0x20026);
}
__attribute__((section(".vectors"))) const struct { volatile uint32_t *stack; void (*start)(void); }
    vectors = {STACK_TOP, reset};
"""
BOARD = (
    "qemu-system-arm -M mps2-an386 -display none -icount shift=0 -kernel a.out -chardev stdio,id=o "
    "-semihosting-config enable=on,chardev=o -device loader,file=image,addr=0x21000000"
)


def output_of(command: str, given: bytes = b"") -> bytes:
    return subprocess.check_output(command.split(), input=given, timeout=600)


def agreement(logits: np.ndarray, expected: np.ndarray) -> str:
    if np.array_equal(logits, expected):
        return "the same bits as Engine"
    return f"off Engine by {np.abs(logits - expected).max() / np.abs(expected).max():.1e}"


def measure(path: Path) -> None:
    engine, export = prunery.Engine(path, 1), c_export(read_model(path, keep_sparse=True))
    image = np.random.default_rng(0).standard_normal((1, *engine.input_shape), np.float32)
    expected = engine(image).ravel()
    write_files(Path(), export.files)
    print(f"{path.name}, {path.stat().st_size:,} bytes")

    Path("main.c").write_text(ON_LINUX)
    output_of(f"aarch64-linux-gnu-gcc -static {STRICT}")
    logits = np.frombuffer(output_of("qemu-aarch64 a.out", image.tobytes()), np.float32)
    print(f"  64-bit Arm: {agreement(logits, expected)}")

    Path("main.c").write_text(FIRMWARE)
    Path("link.ld").write_text(LINKER_SCRIPT)
    image.tofile("image")
    output_of(f"arm-none-eabi-gcc {CORTEX_M4} {STRICT}")
    text, data, bss = map(int, output_of("arm-none-eabi-size a.out").split()[6:9])
    loop_ticks, ticks, stack, *bits = (int(word, 16) for word in output_of(BOARD).split())
    print(f"  Cortex-M4: {agreement(np.uint32(bits).view(np.float32), expected)}")
    estimate = export.table_bytes + export.code_bytes
    print(f"    flash {text + data:,} bytes, of which tables {export.table_bytes:,}", end="")
    print(f" (the export says about {estimate:,})")
    print(f"    RAM {data + bss + stack:,} bytes, of which stack {stack}, beside the picture")
    print(f"    {2 * ticks / loop_ticks:.1f} million instructions for one image")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=lambda text: Path(text).resolve())
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            measure(model)
