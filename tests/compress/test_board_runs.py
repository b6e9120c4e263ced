"""`prune` for a board."""

import json
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from prunery.runs.boards import BOARDS
from prunery.runs.limits import Limits
from prunery_runtime.graph.model_file import read_model
from tests.helpers import TINY, result_of
from tests.nets import conv_bn, head


def normalised_by_groups(num_classes=3):
    return nn.Sequential(conv_bn(3, 4), nn.GroupNorm(2, 4), head(4, num_classes))


@pytest.fixture(scope="module")
def command(npz, dense_weights):
    return f"prune {TINY} --dataset {npz} --weights {dense_weights} --epochs 3"


def test_a_board_that_has_room_gets_the_whole_model_and_its_export(command, cli):
    printed = cli(f"{command} --board pico --out run").out
    result = result_of("run")
    assert result["stage"] == "dense" and result["goal"]["max_ram"] == BOARDS["pico"].ram
    assert "On a Raspberry Pi Pico" in printed and "estimate" in Path("run/report.html").read_text()
    assert result["verdict"]["level"] != "bad" and "arduino" in result["next_step"]["command"]
    exported = json.loads(cli("export run --format c --out c --json").out)
    for key in ("ram_bytes", "flash_bytes", "board_ms"):
        assert exported[key] == result[key]
    cli("export run --format c --board none --out any")
    assert "model_run" in Path("any/model.h").read_text() not in Path("c/model.h").read_text()


def test_a_time_is_the_boards_and_weights_go_in_pairs(command, cli):
    cli(f"{command} --max-ram 100KB --out whole")
    most = 0.8 * result_of("whole")["board_ms"]
    cli(f"{command} --max-ram 100KB --max-ms {most} --out run")
    result = result_of("run")
    assert 0.8 * most < result["board_ms"] <= most
    assert result["goal"]["points"][-1]["latency_ms"] == result["board_ms"]
    convs = [node for node in read_model("run/model.prunery").graph.nodes if node.op == "conv"]
    kept = convs[1].tensors["weight"] != 0
    assert kept.mean() < 0.8 and np.mean(kept[:, ::2] == kept[:, 1::2]) > 0.95


def test_flash_is_a_limit(command, cli):
    cli(f"{command} --max-flash 1MB --out whole")
    most = result_of("whole")["flash_bytes"] - 300
    cli(f"{command} --max-flash {most} --out run")
    assert most - 500 < result_of("run")["flash_bytes"] <= most


@pytest.mark.parametrize("flags", ["--max-drop 5", "--sparsity 0.5"])
def test_a_board_goes_with_a_budget_of_accuracy_or_a_sparsity(command, cli, flags):
    cli(f"{command} --board nano-33-ble {flags} --out run")
    result = result_of("run")
    assert result["sparsity"] > 0.3 and result["goal"]["name"] == "speed" and result["ram_bytes"]


def test_a_sparsity_that_misses_the_board_leads_to_a_run_that_fits(command, cli, monkeypatch):
    cli(f"{command} --board pico --out whole")
    whole = result_of("whole")["flash_bytes"]
    monkeypatch.setitem(BOARDS, "pico", BOARDS["pico"]._replace(flash=whole - 300))
    cli(f"{command} --board pico --sparsity 0.01 --out run", 1)
    cli(f"{result_of('run')['next_step']['command'].removeprefix('prunery ')} --out next")
    assert result_of("next")["flash_bytes"] <= whole - 300
    assert "Run 2 is for a Raspberry Pi Pico" in cli("report run next --out both").out


def test_a_board_outlasts_other_limits_in_a_fit_from_its_run():
    pico, accuracy = Limits.of({"board": "pico", "max_ms": 90}), Limits(min_accuracy=80)
    assert Limits().after(pico) == pico and accuracy.after(Limits(max_ms=1)) == accuracy
    assert accuracy.after(pico) == Limits.of({"board": "pico", "min_accuracy": 80})
    assert Limits(max_ram=9).after(pico) == Limits.of({"board": "pico", "max_ram": 9})
    assert (other := Limits.of({"board": "esp32-s3"})).after(pico) == other


def test_what_no_board_can_have_is_refused(command, cli, npz):
    assert "--image-size" in cli(f"{command} --max-ram 500 --out a", 2).err
    assert "int16" in cli(f"{command} --board pico --quantize none --out b", 2).err
    assert "not both" in cli(f"{command} --max-ram 9KB --sparsity 0.5 --out c", 2).err
    assert "pico" in cli(f"{command} --board picko --out d", 2).err
    arch = "--arch tests.compress.test_board_runs:normalised_by_groups"
    assert "no kernel" in cli(f"prune {arch} --dataset {npz} --board pico --out e", 2).err
    assert not Path("e/metrics.jsonl").exists()
