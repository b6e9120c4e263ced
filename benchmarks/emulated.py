"""Building a board's export with a real cross compiler, and running it under QEMU.

From Debian it needs gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm; and for
Xtensa, gcc-xtensa-lx106 and qemu-system-misc. It works in the current folder.
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Core(NamedTuple):
    compiler: str
    machine: str
    code_at: int
    data_at: int
    frames_at: int


_ARM = "-display none -chardev stdio,id=o -semihosting-config enable=on,chardev=o"
CORES = {
    "cortex-m4": Core(
        "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb",
        f"qemu-system-arm -M mps2-an386 {_ARM}",
        *(0, 0x20000000, 0x21000000),
    ),
    # A Cortex-M3 runs its code, and is told to trap unaligned loads as it would.
    "cortex-m0+": Core(
        "arm-none-eabi-gcc -mcpu=cortex-m0plus -mthumb",
        f"qemu-system-arm -M mps2-an385 {_ARM}",
        *(0, 0x20000000, 0x21000000),
    ),
    # The ESP8266's instructions, which the ESP32's cores have too.
    "xtensa": Core(
        "xtensa-lx106-elf-gcc -ffreestanding divide.c",
        "qemu-system-xtensa -M sim -cpu sample_controller -m 64M -display none -semihosting",
        *(0x50000000, 0x60400000, 0x61000000),
    ),
}
_STRICT = "-std=c99 -Wall -Wextra -Werror -nostdlib -T link.ld"
_LINKER_SCRIPT = """
ENTRY(start)
SECTIONS {{
    .text {code_at} : {{ KEEP(*(.vectors)) *(.literal* .text*) *(.rodata*) *(.ARM.exidx*) }}
    .bss {data_at} : {{ *(.bss*) }}
}}
"""
# The ESP8266 has these in ROM. Here they are the ESP32's instructions, which its assembler lacks.
_XTENSA_DIVISION = r"""
#define BY(name, code) \
    __asm__(".text; .align 4; .global " #name "; " #name ": .byte 0x30, 0x22, " #code "; ret");
BY(__udivsi3, 0xc2) BY(__divsi3, 0xd2) BY(__umodsi3, 0xe2) BY(__modsi3, 0xf2)
unsigned long long __muldi3(unsigned long long a, unsigned long long b) {
    unsigned long long product = 0;
    for (; b; b >>= 1, a += a) product += b & 1 ? a : 0;
    return product;
}
"""
# With -icount the timer runs by instructions, and a loop of known length gives its rate.
_FIRMWARE = r"""
#include MODEL
enum { STACK_WORDS = 2048, TURNS = 100000 };
#define UNTOUCHED 0x5aa5c33cu
uint32_t stack[STACK_WORDS] __attribute__((aligned(16)));
static uint32_t arena[(MODEL_ARENA_BYTES + 3) / 4];
#ifdef __XTENSA__
static void ask_host(int request, int first, const void *second, int third) {
    register int a2 __asm__("a2") = request, a3 __asm__("a3") = first, a5 __asm__("a5") = third;
    register const void *a4 __asm__("a4") = second;
    __asm__ volatile(".byte 0, 0x51, 0" : "+r"(a2), "+r"(a3) : "r"(a4), "r"(a5) : "memory");
}
#define WRITE(text) ask_host(4, 1, text, 9)
#define LEAVE() ask_host(1, 0, 0, 0)
#define BEGIN()
#define NOW() ({ uint32_t n; __asm__ volatile("rsr %0, ccount" : "=r"(n) : : "memory"); n; })
#define SPIN(n) __asm__ volatile("1: addi %0, %0, -1; bnez %0, 1b" : "+r"(n))
#define STACK_POINTER(p) __asm__ volatile("mov %0, a1" : "=r"(p))
__asm__(".section .vectors, \"ax\"; .global start; start: j 1f; .align 4; 2: .word stack + 8192;"
        "1: l32r a1, 2b; j reset; .text");
#else
static void ask_host(int request, const void *argument) {
    register int r0 __asm__("r0") = request;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}
#define TIMER ((volatile uint32_t *)0x40000000)
#define WRITE(text) ask_host(4, text)
#define LEAVE() ask_host(0x18, (void *)0x20026)
#define BEGIN() TIMER[2] = TIMER[1] = ~0u, TIMER[0] = 1, \
    *(volatile uint32_t *)0xE000ED14 |= __ARM_ARCH == 6 ? 8 : 0
#define NOW() (~TIMER[1])
#define SPIN(n) __asm__ volatile(".syntax unified; 1: subs %0, #1; bne 1b" : "+l"(n) : : "cc")
#define STACK_POINTER(p) __asm__ volatile("mov %0, sp" : "=r"(p))
#define reset start
void start(void);
__attribute__((used, section(".vectors"))) const struct { uint32_t *stack; void (*start)(void); }
    vectors = {stack + STACK_WORDS, start};
#endif
__attribute__((noinline)) static void print(uint32_t number) {
    static char text[10];
    for (int n = 7; n >= 0; n--, number >>= 4) text[n] = "0123456789abcdef"[number & 15];
    text[8] = ' ', WRITE(text);
}
void reset(void) {
    BEGIN();
    uint32_t turns = TURNS, then = NOW();
    SPIN(turns);
    print(NOW() - then);
    for (const int32_t *given = (const int32_t *)FRAMES; *given; given += *given) {
        const model_frame frame = {given + 4, given[1], given[2], (model_format)given[3], 0};
#ifdef BY_CALL
        source from;
        from.frame = &frame;
        for (size_t n = 0; n < sizeof calls / sizeof *calls; n++) {
            then = NOW();
            run_call(calls[n], arena, &from);
            print(NOW() - then);
        }
#else
        model_answer answer;
        volatile uint32_t *top, *deepest;
        STACK_POINTER(top);
        for (deepest = stack; deepest < top; deepest++) *deepest = UNTOUCHED;
        then = NOW();
        model_classify(&frame, &answer, arena);
        then = NOW() - then;
        for (deepest = stack; *deepest == UNTOUCHED;) deepest++;
        print(then), print(4 * (top - deepest));
        print(answer.index), print(answer.sure), print(answer.per_mille);
#endif
    }
    LEAVE();
}
"""


class Frame(NamedTuple):
    pixels: bytes
    width: int
    height: int
    format: int = 0


class Ran(NamedTuple):
    instructions: int
    stack_bytes: int
    index: int
    sure: int
    per_mille: int


def output_of(command: str) -> bytes:
    return subprocess.check_output(command.split(), stdin=subprocess.DEVNULL, timeout=120)


def flash_bytes(core: str, flags: str = "-O2") -> int:
    """Of model.c, linked with what it needs of the compiler's library. It needs no C library."""
    _link(core, f"{flags} model.c -Wl,-e,model_classify")
    size = CORES[core].compiler.split()[0].replace("gcc", "size")
    text, data, zeroed = map(int, output_of(f"{size} a.out").split()[6:9])
    assert not data and not zeroed, "the export has variables of its own"
    return text


def classify(core: str, frames: Sequence[Frame], flags: str = "-O2") -> list[Ran]:
    rate, words = _run(core, frames, f'{flags} -DMODEL="model.h" model.c', shift=4)
    return [Ran(round(ticks * rate), *rest) for ticks, *rest in words.reshape(-1, 5).tolist()]


def instructions_by_call(core: str, picture: Frame) -> np.ndarray:
    rate, ticks = _run(core, [picture], '-O2 -DBY_CALL -DMODEL="model.c"', shift=7)
    return rate * ticks


def _link(core: str, flags: str) -> None:
    Path("link.ld").write_text(_LINKER_SCRIPT.format(**CORES[core]._asdict()))
    Path("divide.c").write_text(_XTENSA_DIVISION)
    output_of(f"{CORES[core].compiler} {_STRICT} {flags} -lgcc")


def _run(core: str, frames: Sequence[Frame], flags: str, shift: int) -> tuple[float, np.ndarray]:
    """The instructions in a tick, and what the firmware printed."""
    _, machine, *_, frames_at = CORES[core]
    Path("main.c").write_text(_FIRMWARE)
    _link(core, f"-DFRAMES={frames_at} main.c {flags}")
    Path("frames").write_bytes(b"".join(map(_stored, frames)) + bytes(4))
    loader = f"-device loader,file=frames,addr={frames_at},force-raw=on"
    printed = output_of(f"{machine} -icount shift={shift} -kernel a.out {loader}")
    loop_ticks, *words = (int(word, 16) for word in printed.split())
    return 200_000 / loop_ticks, np.array(words)


def _stored(frame: Frame) -> bytes:
    pixels = frame.pixels + bytes(-len(frame.pixels) % 4)
    return np.int32([4 + len(pixels) // 4, *frame[1:]]).tobytes() + pixels
