"""Compiling an export, and running it on a batch."""

import subprocess
from pathlib import Path

import numpy as np

from prunery.graph.model_file import read_model
from prunery.portable.c_export import c_export

STRICT = ["-Wall", "-Wextra", "-Werror"]
SANITISED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The arena starts dirty and is exactly as large as the header says.
RUNNER = """
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
static float image[MODEL_CHANNELS * MODEL_HEIGHT * MODEL_WIDTH], logits[MODEL_OUTPUTS];
int main(void) {
    void *arena;
    if (posix_memalign(&arena, 64, MODEL_ARENA_BYTES)) return 1;
    memset(arena, 0xff, MODEL_ARENA_BYTES);
    while (fread(image, sizeof image, 1, stdin)) {
        model_run(image, logits, arena);
        fwrite(logits, sizeof logits, 1, stdout);
    }
    free(arena);
    return 0;
}
"""


def write_export(path, folder="c", name="model"):
    export = c_export(read_model(path, keep_sparse=True), name)
    Path(folder).mkdir(exist_ok=True)
    for file, content in export.files.items():
        Path(folder, file).write_bytes(content)
    return export


def build(compiler, main, *sources):
    Path("main.c").write_text(main)
    command = [*compiler, *STRICT, "-Ic", "main.c", *(sources or ["c/model.c"]), "-lm", "-o", "a"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode and not done.stderr, done.stderr[:1200]
    return "./a"


def logits_of(command, images):
    printed = subprocess.run(command, input=images.tobytes(), capture_output=True)
    assert not printed.returncode and not printed.stderr, printed.stderr[:1200]
    return np.frombuffer(printed.stdout, np.float32).reshape(len(images), -1)
