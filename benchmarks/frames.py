"""Photos as camera frames through C: agreement with Python, and the cost on a Cortex-M4.

python -m benchmarks.frames MODEL PHOTOS

From Debian it needs gcc, qemu-system-arm and gcc-arm-none-eabi.
"""

import argparse
import contextlib
import ctypes
import re
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import prunery
from benchmarks.microcontroller import BOARD, CORTEX_M4, FIRMWARE, LINKER_SCRIPT, output_of
from prunery.export.destination import write_files
from prunery.export.frames.frames import frame_code, frame_room_bytes
from prunery.export.portable.c_export import c_export
from prunery_runtime.graph.model_file import ModelFile, read_model
from prunery_runtime.images.decode import SUFFIXES, decode

FORMATS = ("RGB888", "RGB565", "RGB565_LE", "GREY")
ON_THE_HOST = """
#include "model.c"
int classify(const void *pixels, int width, int height, int format) {
    static char arena[MODEL_ARENA_BYTES] __attribute__((aligned(64)));
    model_frame frame = {pixels, width, height, (model_format)format, 0};
    return model_classify(&frame, 0, arena);
}
"""
# It stands in for the network in microcontroller.py's firmware.
FITTING_ALONE = """
void model_run(const float *given, float *outputs, void *arena) {
    const int32_t *facts = (const int32_t *)given;
    const model_frame frame = {facts + 3, facts[0], facts[1], (model_format)facts[2], 0};
    static uint8_t row[MODEL_WIDTH * MODEL_CHANNELS];
    void (*volatile fit)(const model_frame *, int, uint8_t *, void *) = fitted_row;
    outputs[0] = frame_is_valid(&frame);
    for (int y = 0; y < MODEL_HEIGHT; y++) fit(&frame, y, row, arena);
}
void *const others[] = {spread_add, is_blank};
"""


def rgb565(picture: Image.Image) -> bytes:
    """The top bits of each channel."""
    return ((np.asarray(picture) >> [3, 2, 3]) << [11, 5, 0]).sum(2).astype(">u2").tobytes()


def compare_labels(engine: prunery.Engine, photos: list[Path]) -> None:
    Path("host.c").write_text(ON_THE_HOST)
    output_of("gcc -O1 -march=native -shared -fPIC host.c -lm -o host.so")
    classify = ctypes.CDLL("./host.so").classify
    pictures = [decode(photo) for photo in photos]
    expected = np.array([each.index for each in engine.predict(pictures)])
    for kind, stored in (("RGB888", Image.Image.tobytes), ("RGB565", rgb565)):
        found = [classify(stored(each), *each.size, FORMATS.index(kind)) for each in pictures]
        same = (found == expected).sum()
        print(f"{kind}: Python's label for {same} of {len(photos)}, {same / len(photos):.2%}")
        right = np.array(engine.classes)[found] == [photo.parent.name for photo in photos]
        print(f"  and its folder's for {np.mean(right):.2%}")


def count_instructions(model: ModelFile) -> None:
    code = f'#include <stddef.h>\n#include "model.h"\n{frame_code(model, "model")}{FITTING_ALONE}'
    Path("fit.c").write_text(code)
    Path("main.c").write_text(FIRMWARE)
    Path("link.ld").write_text(LINKER_SCRIPT)
    output_of(f"arm-none-eabi-gcc {CORTEX_M4} -O2 -fstack-usage -c fit.c")
    output_of(f"arm-none-eabi-gcc {CORTEX_M4} -O2 -nostdlib fit.o main.c")
    code_bytes = int(output_of("arm-none-eabi-size fit.o").split()[6])
    frames = dict(re.findall(r"(\w+)\t(\d+)", Path("fit.su").read_text()))
    stack = int(frames["fitted_row"]) + int(frames["sum_columns"])
    print(f"Cortex-M4: {code_bytes:,} bytes of code, {stack} of stack", end=", ")
    print(f"{frame_room_bytes(model)} of working memory")
    _, height, width = model.graph.input_shape
    for size in ((width, height), (160, 120), (320, 240)):
        for kind in ("RGB888", "RGB565", "GREY"):
            facts = np.int32([*size, FORMATS.index(kind)]).tobytes()
            Path("image").write_bytes(facts + np.random.default_rng(0).bytes(3 * size[0] * size[1]))
            loop_ticks, ticks, *_ = (int(word, 16) for word in output_of(BOARD).split())
            cost = f"{2 * ticks / loop_ticks:.2f} million instructions"
            print(f"  {size[0]}x{size[1]} {kind}: {cost}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "photos"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    given = parser.parse_args()
    model = read_model(given.model, keep_sparse=True)
    photos = sorted(each for each in given.photos.rglob("*") if each.suffix.lower() in SUFFIXES)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_files(Path(), c_export(model).files)
        count_instructions(model)
        compare_labels(prunery.Engine(given.model, 1), photos)
