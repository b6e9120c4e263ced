"""Most runs here are the first release's, with other figures and records written into them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.stats import binomtest

from prunery.papers.studies import admission
from prunery.runs.report import comparison_page, pages
from prunery.runs.report.compared_runs import find_runs
from prunery.runs.report.comparison import Comparison
from tests.helpers import ROOT, TINY, result_of, words_in_plots

OLD_RUN = ROOT / "tests" / "fixtures" / "format-1" / "run"
IMAGES = [f"{number:016x}" for number in range(61)]
OTHERS = [*IMAGES[1:], "f" * 16]
UNLABELLED = {"unlabelled": True, "test_agreement": 90.0, "val_agreement": 90.0}
UNLABELLED |= {"dense_test_agreement": 100.0}


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    monkeypatch.setattr(comparison_page, "data_uri", lambda _: "data:,")


def make_run(name, tested=None, digest=None, **figures):
    folder = Path(shutil.copytree(OLD_RUN, name))
    (folder / "result.json").write_text(json.dumps(result_of(folder) | figures))
    record = json.loads((folder / "run.json").read_text())
    record["digests"]["dataset"] = digest or record["digests"]["dataset"]
    if figures.get("command") == "fit":
        record |= {"command": "fit", "settings": {"minutes": 10}}
    (folder / "run.json").write_text(json.dumps(record))
    if tested is not None:
        split = {"format_version": 1, "complete": True, "train": [], "val": [], "test": tested}
        (folder / "split.json").write_text(json.dumps(split))
    return folder


def compared(cli, words):
    return json.loads(cli(f"report {words} --json").out)


def test_runs_of_every_command_are_set_side_by_side(cli, npz, pruned_run):
    cli(f"train {TINY} --dataset {npz} --epochs 1 --image-size 12 --out trained")
    cli(f"prune {TINY} --dataset {npz} --epochs 2 --max-size 100KB --out goal")
    folders = ["trained", "goal", str(pruned_run), str(make_run("fitted", command="fit"))]
    found, printed = compared(cli, " ".join(folders)), cli(["report", *folders]).out
    assert [run["run"] for run in found["runs"]] == folders
    for run, result in zip(found["runs"], map(result_of, folders), strict=True):
        assert all(run[key] == result[key] for key in ("test_accuracy", "file_bytes", "command"))
        assert run["latency_ms"]["engine"] == result["latency_ms"]["engine"]
        right = sum(row["correct"] for row in result["by_class"])
        interval = binomtest(right, result["test_images"]).proportion_ci(method="wilson")
        assert run["interval"] == pytest.approx([100 * each for each in interval])
        for shown in printed, Path("report/report.html").read_text():
            assert f"{result['test_accuracy']:.1f} ({100 * interval.low:.1f}-" in shown
            assert f"{result['file_bytes'] / 1e3:.1f} KB" in shown
    assert {run["test_set"] for run in found["runs"][:3]} == {"T1"}
    assert [path.name for path in Path("report").iterdir()] == ["report.html"]


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ({}, {}, None),
        ({}, {"tested": IMAGES}, None),
        ({"tested": IMAGES}, {"tested": [f"{e} b.png" for e in IMAGES[::-1]], "digest": "b"}, None),
        ({"tested": IMAGES}, {"tested": [*IMAGES, "e" * 16]}, None),
        ({"tested": IMAGES}, {"tested": OTHERS}, "Accuracy is not comparable"),
        ({}, {"digest": "b"}, "Accuracy may not be comparable"),
        ({"tested": []}, {"tested": [], "digest": "b"}, "Accuracy may not be comparable"),
        ({"tested": IMAGES}, {"tested": 5, "digest": "b"}, "Accuracy may not be comparable"),
        (
            {"tested": IMAGES},
            {"tested": IMAGES, "by_class": [{"name": n, "images": n} for n in (60, 1)]},
            "Accuracy is not comparable",
        ),
        ({}, {"processor": "Cortex-A76"}, "Times are not comparable"),
        ({}, {"isa": "avx2"}, "Times are not comparable"),
    ],
)
def test_it_says_when_runs_are_not_comparable(first, second, warning):
    comparison = Comparison(*find_runs([make_run("a", **first), make_run("b", **second)]))
    found, cells = comparison.as_dict(), " ".join(comparison.table()[1][1])
    assert [each.partition(":")[0] for each in found["warnings"]] == [warning] * bool(warning)
    assert found["same_test_set"] == ("Accuracy" not in str(warning)) == ("[T2]" not in cells)
    assert found["same_processor"] == ("Times" not in str(warning)) == ("[P2]" not in cells)


def test_a_run_with_no_list_joins_neither_of_two_lists_that_share_its_digest():
    folders = [make_run("old"), make_run("a", IMAGES), make_run("b", OTHERS)]
    (warning,) = Comparison(*find_runs(folders)).warnings()
    assert warning.startswith("Accuracy is not comparable")
    assert "the same: T1 and T2, T1 and T3." in warning


def test_agreement_is_never_shown_as_accuracy(cli):
    folders = [make_run("labelled"), make_run("a", **UNLABELLED)]
    for folder in folders[1], make_run("b", **UNLABELLED, dense_start={"digest": "b"}):
        figures = {key: each for key, each in result_of(folder).items() if "accuracy" not in key}
        (folder / "result.json").write_text(json.dumps(figures))
    found = compared(cli, "labelled a")
    assert not found["same_test_set"]
    assert found["runs"][1]["test_agreement"] == 90
    assert "test_accuracy" not in found["runs"][1]
    comparison = Comparison(*find_runs(folders))
    header, (_, row) = comparison.table()
    assert dict(zip(header, row, strict=True))["Accuracy, %"] == "-"
    heights = {
        (panel.get_ylabel(), *line.get_ydata())
        for panel in comparison_page.comparison_plot(comparison).axes
        for line in panel.lines
    }
    assert heights == {("Test accuracy, %", 100), ("Test agreement, %", 90)}
    assert "different test images or dense models" in cli("report a b").out


def test_failed_runs_are_marked_and_unreadable_ones_are_named(cli):
    make_run("runs/a")
    make_run("runs/b", failure="the model has collapsed.").joinpath("model.prunery").unlink()
    make_run("runs/c-before-failures-were-recorded", collapsed=True)
    make_run("runs/d-stopped").joinpath("result.json").unlink()
    make_run("runs/e-cut").joinpath("result.json").write_text("{")
    for number, figures in enumerate(
        [{"latency_ms": {}}, {"file_bytes": 0}, {"test_accuracy": "high"}, {"by_class": None}]
    ):
        make_run(f"runs/f{number}", **figures)
    found, printed = compared(cli, "runs runs/a"), cli("report runs").out
    assert [bool(run["failure"]) for run in found["runs"]] == [False, True, True]
    assert ["damaged" in each["reason"] for each in found["left_out"]] == [False] + [True] * 5
    for shown in printed, Path("runs/report.html").read_text():
        assert "runs/b (failed)" in shown
        assert "Failed (runs 2, 3): the model has collapsed." in shown
        assert "Left out: runs/d-stopped is not a finished run" in shown


def test_wrong_folders_are_refused_and_nothing_is_written(cli):
    make_run("a"), make_run("b", command="fit"), Path("empty").mkdir(), Path("mine").mkdir()
    Path("mine/report.html").write_text("mine")
    before = sorted(Path().rglob("*"))
    assert "no folder gone" in cli("report a gone", 2).err
    assert "no runs in empty" in cli("report empty", 2).err
    assert "holds a run" in cli("report a b --out b", 2).err
    assert "would overwrite" in cli("report a b --out mine", 2).err
    assert "no runs of `train` or `prune`" in cli("report b --study", 2).err
    assert sorted(Path().rglob("*")) == before


def test_the_plot_has_each_run_at_its_figures_with_its_interval():
    slow = {"latency_ms": {"engine": 4.0}, "file_bytes": 9e6, "test_accuracy": 50.0}
    runs, _ = find_runs([make_run("a"), make_run("twin"), make_run("slow", **slow)])
    time, size = comparison_page.comparison_plot(Comparison(runs, {})).axes
    for panel, x in (time, 4.0), (size, 9e3):
        assert panel.lines[2].get_xydata().tolist() == [[x, 50]]
        assert panel.collections[2].get_segments()[0].tolist() == [[x, y] for y in runs[2].interval]
        assert [text.get_text() for text in panel.texts] == ["1, 2", "3"]


@pytest.mark.filterwarnings("error")
def test_names_stay_text(cli, monkeypatch):
    monkeypatch.setattr(comparison_page, "data_uri", pages.data_uri)
    name = "<script>$x^$ {{7*7}} [red]\x1b[2J"
    make_run(name, arch=name, dataset=name, processor=name, failure=name, digest="b")
    printed = cli(["report", name, make_run("plain")]).out
    page = Path("report/report.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;$x^$ {{7*7}}") == printed.count("{{7*7}} [red]") == 5
    assert "\x1b" not in printed
    assert all(words >= {"T2", "P2", "failed", "File, KB"} for words in words_in_plots("report"))


@pytest.mark.parametrize("why", ["--study", "a paper's recipe", "a sweep"])
def test_a_study_follows_the_comparison_and_never_reads_a_fit_run(cli, monkeypatch, why):
    make_run("runs/old")
    make_run("runs/fit", command="fit")
    make_run("runs/fit-stopped", command="fit").joinpath("result.json").unlink()
    make_run("runs/fit-without-record", command="fit").joinpath("run.json").unlink()
    if why == "a paper's recipe":
        make_run("runs/paper", recipe="bacp")
    if why == "a sweep":
        Path("runs/sweep.json").write_text('{"format_version": 1}')
    read, read_run = [], admission._read_run
    monkeypatch.setattr(admission, "_read_run", lambda *a: read.append(a[1]) or read_run(*a))
    monkeypatch.setattr("prunery.papers.studies.study_page.data_uri", lambda _: "data:,")
    found = compared(cli, "runs" + " --study" * (why == "--study"))
    assert set(read) - {"paper"} == {"old"}
    assert [run["command"] for run in found["runs"]].count("fit") == 2
    assert [cell["Mean"] for cell in found["cells"]] == [100]
    assert all(Path("runs", name).exists() for name in ("report.md", "report.tex", "cells.csv"))
    page = Path("runs/report.html").read_text()
    assert page.index("runs/fit-without-record") < page.index("<h2>Accuracy")
    assert "an earlier study's" in cli("report runs/old runs/fit --out runs").err


def test_a_comparison_loads_neither_torch_nor_the_papers():
    make_run("runs/a"), make_run("runs/b", command="fit")
    script = """
import sys
from prunery.cli.main import main

assert main(["report", "runs"]) == 0
assert not [name for name in sys.modules if name.startswith(("torch", "prunery.papers"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
