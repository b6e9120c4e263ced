"""A camera's frame through C, against Pillow and the engine."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import prunery
from prunery.export.frames.frames import (
    LONGEST_SIDE,
    frame_code,
    frame_declarations,
    frame_room_bytes,
)
from prunery_runtime.graph.confidence import Confidence
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model
from prunery_runtime.images.preprocess import RESAMPLINGS, Preprocess
from tests.export.building import PLAIN, SANITISED, output_of, run_c, write_c
from tests.export.cases import FORMATS, as_frame, classifier_file

# Each frame has an odd address, and ends where its memory does.
READER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static void take(const model_frame *frame);
int main(void) {
    int32_t facts[5];
    while (fread(facts, sizeof facts, 1, stdin)) {
        char *memory = (char *)malloc(facts[4] + 1);
        model_frame frame = {memory + 1, facts[0], facts[1], (model_format)facts[2], facts[3]};
        if (!fread(memory + 1, facts[4], 1, stdin)) return 1;
        take(&frame);
        free(memory);
    }
    return 0;
}
"""
# From the bottom up and in a dirty room, since no call may lean on an earlier one.
FITTER = """
static void take(const model_frame *frame) {
    static uint8_t picture[HEIGHT][ROW];
    spread seen = { {0}, {0} };
    void *room = malloc(ROOM);
    if (!frame_is_valid(frame)) abort();
    for (int y = HEIGHT - 1; y >= 0; y--) {
        memset(room, 0x55, ROOM);
        fitted_row(frame, y, picture[y], room);
        spread_add(&seen, picture[y]);
    }
    fwrite(picture, sizeof picture, 1, stdout);
    putchar(is_blank(&seen));
    free(room);
}
"""
CLASSIFIER = """
static void take(const model_frame *frame) {
    static char arena[MODEL_ARENA_BYTES] __attribute__((aligned(64)));
    model_answer answer = {7, 7, 7};
    memset(arena, 0xff, sizeof arena);
    int index = model_classify(frame, &answer, arena);
    if (index != answer.index || index != model_classify(frame, NULL, arena)) abort();
    printf("%d %d %d\\n", answer.index, answer.sure, answer.per_mille);
}
"""


def model_of(shape, preprocess, least_spread=4.0):
    return ModelFile(Graph(shape), None, preprocess, None, Confidence(least_spread=least_spread))


def source_of(model):
    parts = frame_declarations(model, "model"), frame_code(model, "model")
    return "#include <stddef.h>\n#include <stdint.h>\n" + "".join(parts)


def fitted_in_c(model, frames, compiler="gcc -std=c99"):
    """The pictures as NCHW, and whether each is blank."""
    channels, height, width = model.graph.input_shape
    sizes = f"-DHEIGHT={height} -DROW={width * channels} -DROOM={frame_room_bytes(model)}"
    main = source_of(model) + READER + FITTER
    printed = run_c(f"{compiler} {SANITISED} {sizes}", main, b"".join(frames), sources="")
    found = np.frombuffer(printed, np.uint8).reshape(len(frames), -1)
    pictures = found[:, :-1].reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    return pictures.astype(int), found[:, -1].astype(bool)


def blotches(random, width, height, low, high):
    """Hard edges, at a size that some of them survive shrinking."""
    coarse = random.integers(low, high, (*random.integers(1, 40, 2), 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST))


def extremes_of(preprocess, picture, shape):
    """`fit`'s picture, and those of four more that are a hair larger or smaller. Pillow's floats
    decide which way a pixel falls that is exactly on the edge of a box."""
    fits, resize = [preprocess.fit(picture, shape)], Image.Image.resize
    if preprocess.resample in ("nearest", "box"):
        for hairs in [(0, 0), (0, 1), (1, 0), (1, 1)]:

            def shifted(image, size, resample, box=None, hairs=hairs):
                padded = Image.fromarray(np.pad(image, [(1, 1), (1, 1), (0, 0)], "edge"))
                box = np.add(box or (0, 0, *image.size), 1) + np.tile(hairs, 2) * 2e-3 - 1e-3
                return resize(padded, size, resample, tuple(box))

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Image.Image, "resize", shifted)
                fits.append(preprocess.fit(picture, shape))
    return np.min(fits, 0).astype(int), np.max(fits, 0).astype(int)


@pytest.mark.parametrize(
    ("resample", "resize", "shape"),
    [
        (None, None, (3, 24, 24)),
        (None, None, (1, 9, 14)),
        (None, None, (3, 1, 2)),
        (None, (19,), (3, 16, 13)),
        (None, (7, 21), (3, 12, 16)),
        ("bicubic", (10,), (1, 13, 15)),
        *[
            (name, [None, (20,), (12, 17)][n % 3], (3, 12, 17))
            for n, name in enumerate(RESAMPLINGS)
            if name != "bilinear"
        ],
    ],
    ids=str,
)
def test_a_fitted_frame_is_within_two_levels_of_pillows(resample, resize, shape):
    random, preprocess = np.random.default_rng(0), Preprocess(resize=resize, resample=resample)
    _, height, width = shape
    sizes = [(1, 1), (width, height), (width, 3 * height), (2 * width, height), (160, 120)]
    sizes += [(LONGEST_SIDE, 30), (30, LONGEST_SIDE), (701, 997)]
    sizes += np.exp(random.uniform(0, 5.5, (60, 2))).astype(int).tolist()
    # Pillow clips a filter's overshoot between its two passes, so the pictures leave room for it.
    levels = (0, 256) if resample in (None, "nearest", "box", "hamming") else (48, 208)
    cases = [
        as_frame(blotches(random, *size, *levels), random.choice(FORMATS), random.choice([0, 5]))
        for size in sizes
    ]
    found, _ = fitted_in_c(model_of(shape, preprocess), [frame for frame, _ in cases])
    for ours, (_, picture) in zip(found, cases, strict=True):
        least, most = extremes_of(preprocess, picture, shape)
        assert max((least - ours).max(), (ours - most).max()) <= 2, picture.size


def test_the_largest_frame_fits_the_room_and_the_sums():
    rgb = blotches(np.random.default_rng(0), LONGEST_SIDE, LONGEST_SIDE, 200, 256)
    frame, picture = as_frame(rgb, "GREY")
    (ours,), _ = fitted_in_c(model_of((1, 3, 3), Preprocess()), [frame], "gcc -O1")
    assert np.abs(ours - Preprocess().fit(picture, (1, 3, 3))).max() <= 1


@pytest.mark.parametrize("channels", [1, 3])
def test_a_frame_of_the_models_size_is_exact_and_blank_by_its_deviation(channels):
    random, shape = np.random.default_rng(0), (channels, 6, 10)
    pictures = [random.integers(0, top, (6, 10, 3), np.uint8) for top in [*range(1, 40), 256]]
    # A deviation of exactly 4.
    pictures.append(np.resize(np.uint8([[100] * 3, [108] * 3]), (6, 10, 3)))
    cases = [as_frame(rgb, kind, gap=3) for rgb in pictures for kind in FORMATS]
    found, are_blank = fitted_in_c(model_of(shape, Preprocess()), [f for f, _ in cases], "g++")
    assert np.array_equal(found, [Preprocess().fit(picture, shape) for _, picture in cases])
    assert np.array_equal(are_blank, found.std((2, 3)).max(1) < 4)
    assert are_blank.any() and not are_blank[-4:].any()


def classified_in_c(frames, compiler):
    printed = run_c(compiler, '#include "c/model.h"' + READER + CLASSIFIER, b"".join(frames))
    return np.array(printed.split(), int).reshape(-1, 3)


@pytest.mark.parametrize(
    ("ending", "confidence"),
    [
        ((5,), None),
        ((5,), Confidence(2.5, 0.4, 20)),
        ((5, nn.Softmax(1)), Confidence(0.5, 0.8, 0)),
        ((1,), Confidence(3, 0.6, 20)),
        ((1, nn.Sigmoid()), Confidence(1, 0.8, 20)),
    ],
    ids=str,
)
def test_answers_are_the_engines(ending, confidence):
    write_model(replace(read_model(classifier_file(*ending)), confidence=confidence), "m")
    write_c("m")
    random = np.random.default_rng(0)
    pictures = [random.integers(0, top, (4, 6, 3), np.uint8) for top in range(1, 257, 2)]
    cases = [as_frame(rgb, FORMATS[n % 4]) for n, rgb in enumerate(pictures)]
    index, sure, per_mille = classified_in_c([f for f, _ in cases], f"g++ {PLAIN}").T
    expected = prunery.Engine("m", 1).predict([picture for _, picture in cases])
    assert index.tolist() == [each.index for each in expected]
    assert sure.tolist() == [each.sure for each in expected] and 0 < sure.mean() < 1
    assert np.abs(per_mille - [1000 * each.probability for each in expected]).max() < 0.51


def test_a_bad_frame_gets_no_class():
    model = read_model(classifier_file(3))
    write_model(replace(model, preprocess=replace(model.preprocess, resize=(64,))), "m")
    write_c("m")
    too_long = LONGEST_SIDE + 1
    bad = [(0, 4, 0, 0), (4, -1, 0, 0), (too_long, 99, 3, 0), (99, too_long, 3, 0), (2, 2, 4, 0)]
    bad += [(2, 2, -1, 0), (2, 2, 0, 5), (2, 2, 1, -4), (257, 1, 3, 0), (1, 257, 3, 0)]
    good = [(2, 2, 0, 6), (256, 1, 3, 0), (1, 256, 3, 0)]
    frames = [np.int32([*facts, 256]).tobytes() + bytes(256) for facts in bad + good]
    answers = classified_in_c(frames, f"gcc -std=c99 {PLAIN} {SANITISED}")
    assert (answers[: len(bad)] == [-1, 0, 0]).all() and (answers[len(bad) :, 0] >= 0).all()


@pytest.mark.parametrize(
    ("flags", "preprocess"),
    [
        ("-O2 -mcpu=cortex-m4", Preprocess()),
        ("-O3 -mcpu=cortex-m4", Preprocess(resize=64, resample="lanczos")),
        ("-Os -mcpu=cortex-m0plus", Preprocess(resize=110, resample="bicubic")),
    ],
)
def test_it_needs_no_library_but_for_32_bit_division(flags, preprocess):
    uses = "void *used[] = {frame_is_valid, fitted_row, spread_add, is_blank};"
    Path("frame.c").write_text(source_of(model_of((3, 96, 96), preprocess, 0)) + uses)
    output_of(f"arm-none-eabi-gcc {flags} -Wall -Wextra -Wconversion -Werror -c frame.c".split())
    needed = re.findall(r"U (\w+)", output_of(["arm-none-eabi-nm", "frame.o"]).decode())
    assert all(re.fullmatch(r"__aeabi_(u?idiv(mod)?|lmul)", each) for each in needed), needed
