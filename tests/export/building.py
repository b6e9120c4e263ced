"""Compiling an export, and running it on a batch."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import prunery
from prunery.export.destination import write_files
from prunery.export.portable.c_export import c_export
from prunery.export.portable.wasm_export import wasm_export
from prunery_runtime.graph.model_file import read_model
from tests.helpers import ROOT, relative_error

SANITISED = "-fsanitize=address,undefined -fno-sanitize-recover=all"
PLAIN = "-DPRUNERY_PLAIN"
# The arena starts dirty and is exactly as large as the header says.
RUNNER = """
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "c/model.h"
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


def examples(heading):
    """The code in one section of the manual."""
    manual = (ROOT / "docs" / "deploying.md").read_text("utf-8")
    section = manual.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.S)


def write_c(path, folder="c", name="model"):
    write_files(Path(folder), c_export(read_model(path, keep_sparse=True), name).files)


def write_wasm(path, folder="web"):
    write_files(Path(folder), wasm_export(read_model(path, keep_sparse=True)))


def output_of(command, given=b""):
    """The words of a command that must succeed in silence."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, input=given, capture_output=True)
    assert not done.returncode and not done.stderr, done.stderr[:1500].decode()
    return done.stdout


def run_c(compiler, main, given=b"", sources="c/model.c"):
    Path("main.c").write_text(main)
    output_of(f"{compiler} -Wall -Wextra -Werror -pedantic main.c {sources} -lm -o a".split())
    return output_of(["./a"], given)


def run_js(script, given=None):
    """`script` has `load` and `given`, and returns JSON."""
    Path("given.json").write_text(json.dumps(given))
    Path("main.mjs").write_text(
        'import { load } from "./web/model.mjs"; import fs from "node:fs";'
        'const given = JSON.parse(fs.readFileSync("given.json"));'
        f"console.log(JSON.stringify(await (async () => {{ {script} }})()));"
    )
    return json.loads(output_of(["node", "main.mjs"]))


def assert_is_engines(logits, path, images):
    """An int16 model's have the same bits, unless a library's logarithm had a part in them."""
    expected = prunery.Engine(path, 1)(images).ravel()
    model, logits = read_model(path), np.array(logits, np.float32).ravel()
    kinds = {node.attrs.get("kind") for node in model.graph.nodes}
    if model.ranges is None or "log" in kinds:
        assert relative_error(logits, expected) < (1e-4 if model.ranges is None else 1e-3)
    else:
        assert np.array_equal(logits, expected)


def check_c(path, images, *compilers):
    write_c(path)
    for compiler in compilers:
        logits = np.frombuffer(run_c(compiler, RUNNER, images.tobytes()), np.float32)
        assert_is_engines(logits, path, images)


def check_wasm(path, images):
    write_wasm(path)
    script = "const { run } = await load(); return given.map((each) => Array.from(run(each)));"
    assert_is_engines(run_js(script, images.reshape(len(images), -1).tolist()), path, images)
