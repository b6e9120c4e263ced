"""The export for microcontrollers: here under sanitizers, and on emulated cores."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import prunery
from benchmarks import emulated
from prunery.export.board.board_export import board_export
from prunery.export.board.entries import linear_entries, pair_entries
from prunery.export.board.lowering import lower
from prunery.export.board.pairing import paired_order
from prunery.export.board.program import BoardProgram
from prunery.export.board.rates import STACK_BYTES
from prunery.export.board.steps import Kind, UnfitError
from prunery.export.destination import write_files
from prunery.importers.models.build import build_model
from prunery_runtime.graph.confidence import probabilities
from prunery_runtime.graph.model_file import write_model
from prunery_runtime.images.preprocess import PIXELS
from tests.export.boards import (
    as_int16,
    float_logits,
    pictures,
    random_board_model,
    run_here,
    without_resizing,
)
from tests.export.building import SANITISED, run_c
from tests.export.cases import HOSTILE, classifier_file
from tests.helpers import lived_in
from tests.nets import Apply, conv_bn, head, tiny

CHECKED = f"gcc -std=c99 -O0 {SANITISED}"


def model_of(module, side=16):
    pixels, preprocess = pictures((3, side, side), 6), PIXELS["imagenet"]
    lived_in(module, torch.from_numpy(preprocess.normalise(pixels)))
    return as_int16(module, pixels, preprocess), pixels


def assert_answers_as_torch(model, pixels, compiler=CHECKED):
    found = run_here(BoardProgram(without_resizing(model)), pixels, compiler)
    outputs = float_logits(model, pixels).reshape(len(pixels), -1)
    expected = probabilities(outputs, model.ending, model.confidence.temperature)
    assert np.abs(found[:, 4:] - expected).max() < 0.015
    assert np.array_equal(found[:, 0], found[:, 1])
    chances = found[np.arange(len(found)), 4 + found[:, 0].astype(int)]
    assert np.array_equal(chances, found[:, 4:].max(1))
    assert np.abs(found[:, 3] / 1000 - chances).max() < 0.001
    clear = np.abs(chances - model.confidence.threshold) > 0.001
    assert np.array_equal(found[clear, 2], chances[clear] > model.confidence.threshold)


@pytest.mark.parametrize("seed", range(16))
def test_random_nets_answer_as_in_torch(seed):
    assert_answers_as_torch(*random_board_model(seed))


def test_the_random_nets_use_every_kernel():
    assert {k for n in range(16) for k in BoardProgram(random_board_model(n)[0]).kinds} == set(Kind)


@pytest.mark.parametrize(
    ("ending", "compiler"),
    [
        ([nn.Linear(4, 3), nn.Softmax(1)], "g++ -x c++ -O2"),
        ([nn.Linear(4, 3), nn.LogSoftmax(1)], "clang -std=c99 -O1"),
        ([nn.Linear(4, 1), nn.Sigmoid()], "gcc -std=c99 -Os"),
    ],
)
def test_an_ending_gives_the_same_probabilities(ending, compiler):
    module = nn.Sequential(conv_bn(3, 4), nn.AdaptiveMaxPool2d(1), nn.Flatten(), *ending)
    model, pixels = model_of(module)
    classes = tuple(HOSTILE[: len(model.class_names)])
    assert_answers_as_torch(replace(model, classes=classes), pixels, compiler)


def test_a_blank_frame_is_not_sure():
    module = tiny()
    model, pixels = model_of(module)
    model = replace(model, confidence=replace(model.confidence, threshold=0))
    pixels[0], pixels[1] = 0, pixels[1] // 32
    assert run_here(BoardProgram(model), pixels, CHECKED)[:, 2].tolist() == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("core", emulated.CORES)
@pytest.mark.parametrize(("seed", "flags"), [(11, "-O2"), (15, "-Os")])
def test_a_core_gives_the_same_bits_within_what_is_stated(core, seed, flags):
    for command in emulated.CORES[core][:2]:
        if not shutil.which(program := command.split()[0]):
            pytest.skip(f"{program} is not installed")
    model, pixels = random_board_model(seed)
    model = without_resizing(model)
    program, (channels, height, width) = BoardProgram(model), pixels.shape[1:]
    expected = run_here(program, pixels, "gcc -std=c99 -O0")[:, 1:4].tolist()
    write_files(Path(), board_export(program))
    kind = 0 if channels == 3 else 3
    frames = [emulated.Frame(p.transpose(1, 2, 0).tobytes(), width, height, kind) for p in pixels]
    *ran, resized = emulated.classify(
        core, [*frames, emulated.Frame(bytes(9600), 80, 60, 1)], flags
    )
    assert [[each.index, each.sure, each.per_mille] for each in ran] == expected
    assert max(each.stack_bytes for each in (*ran, resized)) <= STACK_BYTES
    assert 0 <= program.flash_bytes - emulated.flash_bytes(core, flags) < 6000
    assert program.instructions(core) == pytest.approx(ran[0].instructions, rel=0.1)
    symbols = emulated.output_of(f"{emulated.CORES[core].compiler.split('gcc')[0]}nm a.out")
    assert not any(word in symbols for word in (b"aeabi_f", b"aeabi_d", b"sf3", b"df3"))


def test_a_residual_net_holds_rows_and_not_planes():
    blocks = [Apply(lambda x, a, b: x + b(a(x)), conv_bn(8, 8), conv_bn(8, 8)) for _ in range(2)]
    model, pixels = model_of(nn.Sequential(conv_bn(3, 8), *blocks, head(8)), side=64)
    assert BoardProgram(model).arena_bytes < 8 * 64 * 64 * 2 / 3
    assert_answers_as_torch(model, pixels[:2])


def test_what_waits_for_a_gate_takes_a_byte_a_value():
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
    module = nn.Sequential(conv_bn(3, 16), Apply(lambda x, gate: x * gate(x), gate), head(16))
    model, pixels = model_of(module, side=48)
    assert BoardProgram(model).arena_bytes < 1.2 * 16 * 48 * 48
    assert_answers_as_torch(model, pixels[:2])


@torch.no_grad()
def test_weights_of_one_sign_do_not_overflow_a_sum():
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 2))
    module[1].weight[:], module[1].bias[:] = torch.tensor([[1e-4], [-1e-4]]), 0
    pixels = pictures((3, 64, 64), 3)
    pixels[0], pixels[1] = 255 - pixels[0] // 4, pixels[1] // 4
    assert_answers_as_torch(as_int16(module, pixels, PIXELS["imagenet"]), pixels)


def test_the_answer_outlasts_rows_of_the_picture_that_no_layer_reads():
    module = nn.Sequential(conv_bn(3, 4), nn.Conv2d(4, 5, (2, 16), stride=8), nn.Flatten()).eval()
    pixels = pictures((3, 8, 16), 3)
    assert_answers_as_torch(as_int16(module, pixels, PIXELS["imagenet"]), pixels)


def test_two_models_link_as_one_cpp_program():
    model, _ = model_of(tiny())
    padded = replace(model, preprocess=replace(model.preprocess, resize=(9,)))
    for name, each in (("step", model), ("source", padded)):
        write_files(Path(name), board_export(BoardProgram(each), name))
    main = """#include "step/model.h"
    #include "source/model.h"
    int main(int, char **words) {
        return step_classify((step_frame *)words[1], 0, words[0])
            - source_classify((source_frame *)words[1], 0, words[0]);
    }"""
    assert not run_c("g++ -flto -O1", main, sources="step/model.c source/model.c")


@pytest.mark.parametrize(
    "arch", ["resnet20", "torchvision:mobilenet_v3_small", "torchvision:shufflenet_v2_x0_5"]
)
@torch.no_grad()
def test_published_nets_run_with_dead_filters(arch):
    module = build_model(arch, 4, (3, 32, 32))
    for weight in (each for each in module.parameters() if each.ndim == 4):
        weight[torch.rand(len(weight)) < 0.1] = 0
    model, pixels = model_of(module, side=32)
    assert_answers_as_torch(model, pixels[:2], "gcc -std=c99 -O0")


@given(st.integers(0, 2**32), st.sampled_from([0.0, 0.004, 0.3, 1.0]))
def test_entries_hold_every_weight_at_its_place(seed, density):
    random = np.random.default_rng(seed)
    codes = random.integers(-127, 128, (3, 3, 300, 2)) * (random.random((3, 3, 300, 2)) < density)
    found, number, at = np.zeros_like(codes), 0, -10
    for first, gap, second in (
        np.frombuffer(pair_entries(codes, 10)[0], np.int8).reshape(-1, 3).tolist()
    ):
        if gap:
            at += 10 * gap
            found[number, at % 10, at // 10] += first, second
        elif first or second:
            at += 256 * second + first % 256
        else:
            number, at = number + 1, -10
    assert number == 3 and np.array_equal(found, codes)
    kind, table, _ = linear_entries(codes.reshape(3, -1))
    assert (kind == Kind.SPARSE_LINEAR) == (density < 0.01)
    assert len(table) <= 2 * np.count_nonzero(codes) + 30


def test_channels_that_are_read_alike_share_a_word():
    reads = np.random.default_rng(0).random((4, 50)) < 0.4
    order = paired_order(np.concatenate([reads, reads[:3]]), np.arange(7))
    assert sorted(order) == list(range(7))
    assert (order[:-1:2] % 4 == order[1::2] % 4).sum() >= 2


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.GroupNorm(2, 4), "operation norm"),
        (nn.ELU(), "function elu"),
        (nn.Upsample(9), "pixels"),
    ],
)
def test_what_has_no_kernel_is_named(layer, words):
    with pytest.raises(UnfitError, match=words):
        lower(model_of(nn.Sequential(conv_bn(3, 4)[:2], layer, conv_bn(4, 4), head(4)))[0])


def test_the_command_says_what_it_takes_and_whether_that_fits(cli):
    write_model(model_of(tiny())[0], "m")
    printed = cli("export m --format c --board pico --out pico").out
    assert "estimated" in printed and "Pico" in printed and "rows of" in printed
    figures = json.loads(cli("export m --format c --board stm32f411 --out stm --json").out)
    assert figures["fits"] and figures["ram_bytes"] == figures["arena_bytes"] + STACK_BYTES
    assert f"ARENA_BYTES {figures['arena_bytes']}\n" in Path("stm/model.h").read_text()
    assert Path("stm/model.c").read_text() == Path("pico/model.c").read_text()
    wide = nn.Sequential(conv_bn(3, 300), conv_bn(300, 2), head(2))
    write_model(model_of(wide, side=48)[0], "wide")
    printed = cli("export wide --format arduino --board stm32f411 --out wide-library --json")
    assert not json.loads(printed.out)["fits"] and "does not fit" in printed.err


def test_a_float32_model_is_told_to_quantize(cli):
    assert "prunery quantize" in cli(f"export {classifier_file(2)} --format arduino --out a", 2).err
    assert "--board is for" in cli("export m --board pico --out m.onnx", 2).err
    assert not Path("a").exists() and prunery.Engine("m", 1)
