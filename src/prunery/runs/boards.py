"""The boards that --board names, and what each leaves for a model."""

from typing import Literal, NamedTuple

BoardName = Literal["esp32-s3", "pico", "nano-33-ble", "stm32f411"]
# 160 by 120 pixels in RGB565, as the Arduino examples take it.
FRAME_BYTES = 160 * 120 * 2
_KIB = 1024
# Assumed from the instructions' timings. An emulator cannot count cycles.
_CYCLES_AN_INSTRUCTION = {"cortex-m4": 1.6, "cortex-m0+": 1.5, "xtensa": 1.3}


class Board(NamedTuple):
    """`ram` and `flash` are for the model: what a program may use, less the frame and the rest."""

    label: str
    core: str
    megahertz: int
    ram: int | None = None
    flash: int | None = None

    def milliseconds(self, instructions: float) -> float:
        return instructions * _CYCLES_AN_INSTRUCTION[self.core] / self.megahertz / 1e3


def _left(ram: int, program_ram: int, flash: int, program_flash: int) -> tuple[int, int]:
    return (ram - program_ram) * _KIB - FRAME_BYTES, (flash - program_flash) * _KIB


BOARDS = {
    # Arduino gives a sketch's data 320 of its 512 KiB, and its code one partition of the flash.
    "esp32-s3": Board("an ESP32-S3", "xtensa", 240, *_left(320, 96, 1280, 448)),
    "pico": Board("a Raspberry Pi Pico", "cortex-m0+", 125, *_left(256, 56, 2048, 192)),
    "nano-33-ble": Board("an Arduino Nano 33 BLE", "cortex-m4", 64, *_left(256, 64, 960, 128)),
    "stm32f411": Board("an STM32F411", "cortex-m4", 100, *_left(128, 16, 512, 64)),
}
# For --max-ram or --max-flash alone.
ANY_BOARD = Board("a Cortex-M4", "cortex-m4", 100)
