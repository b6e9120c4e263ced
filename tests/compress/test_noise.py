import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import prunery.compress.timing
from prunery.compress import measure
from prunery.runs.folder import RunFolder
from prunery.runs.report.noise import claimed_speedup, ratio_interval
from prunery.runs.report.summary import bench_lines, table_note, tables
from prunery.runs.report.verdict import verdict
from prunery_runtime.graph.model_file import read_model


@pytest.mark.parametrize("rounds", [8, 9, 25, 2000])
def test_the_interval_is_the_sign_tests(rounds):
    ratios = np.random.default_rng(0).lognormal(size=rounds)
    expected = stats.quantile_test(ratios).confidence_interval(0.99)
    assert ratio_interval(ratios, np.ones(rounds)) == [expected.low, expected.high]


@pytest.mark.parametrize(("truth", "least", "most"), [(1, 0, 0.02), (3, 0.95, 1), (1 / 3, 0.95, 1)])
def test_on_a_busy_machine_only_real_ratios_are_claimed(truth, least, most):
    claims = []
    for a, b in np.random.default_rng(0).lognormal(0, 0.4, (500, 2, 15)):
        latency = {"a": np.median(truth * a), "b": np.median(b)}
        claims.append(claimed_speedup(latency, {"a/b": ratio_interval(truth * a, b)}, "a", "b"))
    assert least <= np.mean([claim is not None for claim in claims]) <= most


@pytest.mark.parametrize(("dense", "claimed"), [([1.2], True), ([1.2, 1.2, 0.7], False)])
def test_one_median_is_claimed_only_when_the_rounds_agree(pruned_run, monkeypatch, dense, claimed):
    clock = SimpleNamespace(now=0.0, sleep=lambda _: None)
    clock.perf_counter = clock.thread_time = lambda: clock.now

    def taking(seconds):
        calls = itertools.cycle(np.repeat(seconds, 2).tolist())
        return lambda _: setattr(clock, "now", clock.now + next(calls))

    for module in (prunery.compress.timing, measure):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(measure.Engine, "__call__", staticmethod(taking([1])))
    run = RunFolder(pruned_run)
    beside = {"dense_onnxruntime": taking(dense), "onnxruntime": taking([1])}
    timing = measure.measure(read_model(run.model), beside=beside).timing()
    assert timing["speedup"] == pytest.approx(1.2)
    result = replace(run.read_result(), **timing, confidence=None)
    ((_, rows),) = tables(result)
    assert [row[-1] for row in rows[-2:]] == ["1.2x faster" if claimed else "within noise"] * 2
    assert verdict(result)["reasons"][-1].count("1.2x") == 2 * claimed
    assert ("1.2x" in " ".join(bench_lines(timing))) == claimed
    assert ("varied widely" in table_note(result)) != claimed
