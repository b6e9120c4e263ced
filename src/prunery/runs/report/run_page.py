"""One run's report.html."""

import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator

from prunery.runs.folder import RunFolder
from prunery.runs.report import accuracy, summary
from prunery.runs.report.baseline import BASELINE_NOTE, baseline_table
from prunery.runs.report.candidates import candidate_plot, candidate_table
from prunery.runs.report.pages import data_uri, new_plot, render
from prunery.runs.result import Result, stage_label, stages_to
from prunery_runtime.atomic import write_atomically


def write_run_page(folder: RunFolder, result: Result, target: Path | None = None) -> None:
    changes = folder.read_changes() or []
    stages = stages_to(result.stage, result.goal)
    epochs = [epoch for epoch in folder.read_metrics() if epoch["stage"] in stages]
    page = render(
        Path(__file__).with_name("run.html"),
        result=result,
        epochs={stage_label(phase): count for phase, count in result.epochs.items()},
        dataset=Path(result.dataset).name,
        tables=headline_tables(result),
        timing_note=table_note(result),
        classes=_class_rows(result),
        pictures=[change for change in changes if "png" in change],
        counts=Counter(change["kind"] for change in changes),
        wrong_twice=sum(
            row["images"] - row["correct"] - row["lost"] for row in result.by_class if "lost" in row
        ),
        curves=_curves(epochs, result.metric) if epochs else None,
        candidate_plot=data_uri(candidate_plot(result)) if result.candidates else None,
        candidate_table=candidate_table(folder, result),
        config=folder.read_config(),
    )
    write_atomically(target or folder.report, page)


def headline_tables(result: Result) -> list[tuple[summary.Row, list[summary.Row]]]:
    if result.fit:
        return [baseline_table(result)]
    return [] if result.found_nothing else summary.tables(result)


def table_note(result: Result) -> str:
    return f"{BASELINE_NOTE} " * bool(result.fit) + summary.timing_note(result)


def _class_rows(result: Result) -> list[dict[str, Any]]:
    compared = result.dense_test_accuracy is not None and not result.unlabelled
    paid = {r["name"] for r in accuracy.classes_that_paid(result.by_class)} if compared else ()
    rows = []
    # A model may know a thousand classes, and see five in these images.
    for row in (row for row in result.by_class if row["images"] or not result.unlabelled):
        shown: dict[str, Any] = {"name": row["name"], "images": row["images"], "change": 0.0}
        shown["paid"] = row["name"] in paid
        for side, right in (("before", row.get("dense_correct")), ("after", row["correct"])):
            if row["images"] and right is not None:
                low, high = accuracy.wilson_interval(right, row["images"])
                shown[side] = {"value": 100 * right / row["images"], "low": low, "high": high}
        if "lost" in row and row["images"]:
            shown["change"] = 0.0 - accuracy.class_drop(row)
        rows.append(shown)
    return sorted(rows, key=lambda row: row["change"])


def _curves(epochs: list[dict[str, Any]], metric: str) -> str:
    labels = {
        "loss": "Training loss",
        "val_accuracy": f"Validation {metric}, %",
        "sparsity": "Sparsity",
    }
    figure, axes = new_plot(*(("Epoch", label) for label in labels.values()))
    for phase, numbered in itertools.groupby(enumerate(epochs, 1), lambda pair: pair[1]["phase"]):
        numbers, records = zip(*numbered, strict=True)
        for panel, key in zip(axes, labels, strict=True):
            panel.plot(numbers, [record[key] for record in records], ".-", label=stage_label(phase))
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes[0].legend(frameon=False)
    return data_uri(figure)
