import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import prunery
from tests.runtime.engine.cases import live_model, saved_as_int16


@pytest.mark.filterwarnings("ignore:Using padding")
def test_mutated_files_give_an_error_or_the_right_answer():
    for seed in range(30):
        (prunery.save if seed % 3 else saved_as_int16)(*live_model(seed), f"{seed}.prunery")
    counts = json.loads(
        subprocess.check_output([sys.executable, "-m", "tests.runtime.engine.mutate", "25"])
    )
    assert counts["refused"] > 200
    assert counts["right"] > 60
    assert counts["ran in int16"] > 30


def write(nodes, shape, arrays=None):
    header = {"format_version": 1, "input_shape": shape, "flat_output": False, "nodes": nodes}
    header |= {"classes": None, "preprocess": None}
    safetensors.numpy.save_file(arrays or {}, "m", {"prunery": json.dumps(header)})


RELU = {"op": "activation", "inputs": [0], "attrs": {"kind": "relu", "parameters": []}}
EDGED = {"kind": "avg", "kernel": [3, 3], "stride": [1, 1], "padding": [1, 1, 1, 1]}
POOL = {"kind": "avg", "kernel": [256, 256], "stride": [1, 1], "padding": [255, 255, 0, 0]}


@pytest.mark.parametrize(
    ("nodes", "shape", "message"),
    [
        ([], [3, 5000, 5000], "4096"),
        ([], [2000, 4096, 4096], "values"),
        ([RELU] * 20_001, [1, 1, 1], "nodes"),
        ([RELU] * 100, [1 << 20, 1, 1], "channels"),
        ([RELU], [15, 4096, 4096], "2 GiB"),
        (
            [{"op": "conv", "inputs": [0], "tensors": {"weight": [1 << 20] * 4}}],
            [1, 1, 1],
            "weights",
        ),
        ([{"op": "pool", "inputs": [0], "attrs": POOL}], [4096, 2, 2], "taps"),
        (
            [{"op": "pool", "inputs": [n], "attrs": EDGED} for n in range(9)],
            [1, 2048, 2048],
            "taps",
        ),
        (
            [{"op": "constant", "tensors": {"value": [16, 4096, 4096]}}],
            [1, 1, 1],
            "constants",
        ),
    ],
)
def test_files_past_a_limit_are_refused(nodes, shape, message):
    write(nodes, shape)
    with pytest.raises(prunery.PruneryError, match=message):
        prunery.Engine("m")


def test_a_join_of_one_wide_input_many_times_over_is_refused():
    join = {"op": "gather", "inputs": [0] * 1000, "tensors": {"index": None}}
    write([join], [1 << 20, 1, 1], {"1.index": np.zeros(2, np.int32)})
    with pytest.raises(prunery.PruneryError, match="joins"):
        prunery.Engine("m")


def test_depthwise_windows_whose_masks_would_fill_the_memory_are_refused():
    nodes, arrays = [], {}
    for n, width in enumerate((5, 7, 9)):
        attrs = {"stride": [1, 1], "padding": [0, width // 2] * 2, "dilation": [1, 1], "groups": 2}
        tensors = {"weight": None, "bias": None}
        nodes.append({"op": "conv", "inputs": [n], "attrs": attrs, "tensors": tensors})
        arrays[f"{n + 1}.weight"] = np.ones((2, 1, 1, width), np.float32)
        arrays[f"{n + 1}.bias"] = np.ones(2, np.float32)
    write(nodes, [2, 4096, 4096], arrays)
    with pytest.raises(prunery.PruneryError, match="masks"):
        prunery.Engine("m")


def test_a_state_dict_is_not_taken_for_a_model():
    safetensors.numpy.save_file({"weight": np.zeros(3)}, "m")
    with pytest.raises(prunery.PruneryError, match="state dict"):
        prunery.Engine("m")
