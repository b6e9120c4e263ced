"""A board's export under QEMU: what it states, beside what the linked program takes.

python -m benchmarks.board MODEL [PHOTOS]

With PHOTOS, they also go through its entry point as frames, on this machine, which gives the same
bits. See emulated.py for what it needs.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np

import prunery
from benchmarks import emulated
from benchmarks.frames import compare_labels
from prunery.export.board.board_export import board_export
from prunery.export.board.program import BoardProgram
from prunery.export.destination import write_files
from prunery_runtime.graph.model_file import read_model
from prunery_runtime.images.decode import SUFFIXES

_RGB888, _RGB565, _GREY = 0, 1, 3


def measure(program: BoardProgram) -> None:
    channels, height, width = program.model.graph.input_shape
    noise = np.random.default_rng(0).bytes
    kind = _RGB888 if channels == 3 else _GREY
    own = emulated.Frame(noise(channels * height * width), width, height, kind)
    frames = [own, emulated.Frame(noise(160 * 120 * 2), 160, 120, _RGB565)]
    print(f"Stated: {program.ram_bytes:,} bytes of RAM and {program.flash_bytes:,} of flash")
    for core in emulated.CORES:
        fitted, resized = emulated.classify(core, frames)
        ram = program.arena_bytes + max(fitted.stack_bytes, resized.stack_bytes)
        print(
            f"{core}: {ram:,} of RAM, {emulated.flash_bytes(core):,} of flash, "
            f"{fitted.instructions / 1e6:.2f} million instructions "
            f"(estimated {program.instructions(core) / 1e6:.2f}), "
            f"{resized.instructions / 1e6:.2f} from 160x120 RGB565"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda text: Path(text).resolve())
    parser.add_argument("photos", nargs="?", type=lambda text: Path(text).resolve())
    given = parser.parse_args()
    program = BoardProgram(read_model(given.model, keep_sparse=True))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_files(Path(), board_export(program))
        measure(program)
        if given.photos:
            photos = sorted(p for p in given.photos.rglob("*") if p.suffix.lower() in SUFFIXES)
            compare_labels(prunery.Engine(given.model, 1), photos)
