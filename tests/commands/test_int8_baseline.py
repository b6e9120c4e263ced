import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchvision import transforms

from prunery.commands.run import finish
from prunery.compress.quantization import int8
from prunery.export.to_onnx import to_onnx
from prunery.importers.capture.capture import capture
from prunery.importers.models.build import build_model
from prunery.runs.folder import RunFolder
from prunery.runs.report.gains import beaten_by_int8
from prunery.runs.report.summary import bench_lines
from prunery.runs.report.verdict import verdict
from prunery_runtime.graph.fold import fold
from prunery_runtime.graph.model_file import ModelFile
from tests.helpers import ROOT, blobs, follow_next_step, lived_in, relative_error, result_of


def finish_again(cli, run):
    shutil.copytree(run, "o", ignore=shutil.ignore_patterns("result.json"))
    return cli("prune --config o/config.yaml --out o").out


def test_a_run_reports_the_int8_that_export_writes(cli, npz, pruned_run, with_int8):
    assert "Dense int8" in finish_again(cli, pruned_run)
    assert "Dense int8" in Path("o/report.html").read_text()
    result, arrays = result_of("o"), blobs()
    printed = cli(f"export o/dense.prunery --quantize int8 --dataset {npz} --out m.onnx").out
    images = torch.tensor(arrays["x_test"]).permute(0, 3, 1, 2) / 255
    feed = {"images": transforms.Normalize(**result["preprocess"])(images).numpy()}
    session = onnxruntime.InferenceSession("m.onnx")
    accuracy = 100 * (session.run(None, feed)[0].argmax(1) == arrays["y_test"]).mean()
    assert result["int8_test_accuracy"] == pytest.approx(accuracy)
    assert f"scores {accuracy:.2f}%" in printed
    assert result["int8_file_bytes"] == Path("m.onnx").stat().st_size
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == result["classes"]
    latency = result["latency_ms"]
    assert result["speedup_over_int8"] == latency["dense_onnxruntime_int8"] / latency["engine"]
    cli("export o --out m.onnx")


def test_a_model_that_cannot_be_int8_still_finishes(cli, pruned_run, with_int8, monkeypatch):
    monkeypatch.setattr("onnxruntime.quantization.quantize_static", None)
    assert "Dense int8 is not measured" in finish_again(cli, pruned_run)
    assert "int8_test_accuracy" not in result_of("o")


@pytest.mark.parametrize("reduced", [False, True])
def test_every_layer_runs_as_an_int8_kernel(monkeypatch, reduced):
    reduced |= int8.needs_reduced_range()
    monkeypatch.setattr(int8, "needs_reduced_range", lambda: reduced)
    images = torch.randn(20, 3, 8, 8)
    # Only the first batch has the widest values.
    images[0] *= 2
    model = lived_in(build_model("resnet20", 10, (3, 8, 8)), images)
    proto = int8.static_int8(to_onnx(ModelFile(fold(capture(model, images)))), [images.numpy()])
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimised.onnx", 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    kernels = Counter(node.op_type for node in onnx.load("optimised.onnx").graph.node)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"]) == (19, 9, 1)
    assert relative_error(session.run(None, {"images": images.numpy()})[0], model(images)) < 0.1
    stored = [onnx.numpy_helper.to_array(each) for each in proto.graph.initializer]
    weights = [each for each in stored if each.ndim == 4]
    peaks = np.concatenate([np.abs(each).max((1, 2, 3)) for each in weights])
    assert set(peaks) == {64 if reduced else 127}


@pytest.mark.parametrize(
    ("speedup", "int8_bytes", "accuracy", "words", "level"),
    [
        (2, 2000, 90, None, "good"),
        (0.5, 2000, 90, "faster, and scores 90.00%", "good"),
        (2, 500, 90, "smaller, and scores 90.00%", "good"),
        (0.5, 500, 90, "faster and smaller, and scores 90.00%", "caution"),
        (2, 500, 8, "smaller, but it is no substitute: it scores 8.00%, against 90.00%", "good"),
        (0.5, 500, 60, "faster and smaller, but it is no substitute: it scores 60.00%", "good"),
    ],
)
def test_the_verdict_says_when_int8_wins(pruned_run, speedup, int8_bytes, accuracy, words, level):
    result = replace(
        RunFolder(pruned_run).read_result(),
        by_class=[{"name": "cat", "images": 1000, "correct": 900, "lost": 0, "gained": 0}] * 2,
        test_images=2000,
        test_accuracy=90,
        dense_test_accuracy=90,
        int8_test_accuracy=accuracy,
        file_bytes=1000,
        int8_file_bytes=int8_bytes,
        latency_ms={"dense_onnxruntime": 4, "dense_onnxruntime_int8": speedup, "engine": 1},
        speedup_intervals=None,
    )
    said = verdict(result)
    assert said["level"] == level
    assert said["headline"].startswith("Ship: the dense model as int8") == (level == "caution")
    timed = {"accuracy": {"dense_onnxruntime_int8": accuracy, "engine": 90}, "dense": "d"}
    benched = list(bench_lines(vars(result) | timed))
    for lines in said["reasons"], benched:
        leads = [each for each in lines if each.startswith("Dense int8 is")]
        assert [each.startswith(f"Dense int8 is {words}") for each in leads] == [True] * bool(words)
    assert ("prunery export" in benched[-1]) == bool(words and accuracy == 90)


def test_the_verdicts_int8_command_exports_the_baseline(cli, pruned_run, with_int8, monkeypatch):
    monkeypatch.setattr(finish, "deciding", lambda result: next(beaten_by_int8(slow(result))))
    follow_next_step(cli, finish_again(cli, pruned_run))
    assert Path("o/dense-int8.onnx").stat().st_size == result_of("o")["int8_file_bytes"]
    stored = map(onnx.numpy_helper.to_array, onnx.load("o/dense-int8.onnx").graph.initializer)
    assert all(np.count_nonzero(each) > 0.9 * each.size for each in stored if each.ndim == 4)


def slow(result):
    latency = result.latency_ms | {"engine": 1e3}
    return replace(result, file_bytes=10**6, latency_ms=latency, speedup_intervals=None)


def test_bench_shows_int8_and_says_where_accuracy_is_not_measured(cli, npz, pruned_run):
    found = json.loads(cli(f"bench {pruned_run} --dataset {npz} --seconds 1 --json").out)
    assert found["accuracy"]["engine"] == result_of(pruned_run)["test_accuracy"]
    assert found["accuracy"]["dense_onnxruntime_int8"] > 90
    printed = cli(f"bench {ROOT}/tests/fixtures/format-1/run --seconds 1").out
    (row,) = [line for line in printed.splitlines() if line.startswith("Dense int8, ONNX")]
    assert "not measured" in row


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--quantize int8 --out m.onnx", "together"),
        ("--dataset d --out m.onnx", "together"),
        ("--quantize int8 --dataset d --out m.pt2", "--format onnx"),
    ],
)
def test_export_names_what_int8_needs(cli, pruned_run, words, message):
    assert message in cli(f"export {pruned_run} {words}", 2).err
