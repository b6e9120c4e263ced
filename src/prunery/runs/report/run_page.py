"""One run's report.html."""

import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator

from prunery.runs.folder import RunFolder
from prunery.runs.report import accuracy, summary
from prunery.runs.report.baseline import baseline_table
from prunery.runs.report.candidates import candidate_plots, candidate_table
from prunery.runs.report.hidden_paths import HiddenPaths
from prunery.runs.report.on_board import board_tables
from prunery.runs.report.pages import data_uri, render, small_plot
from prunery.runs.report.photos import worth_a_look
from prunery.runs.result import Result, stage_label, stages_to
from prunery_runtime.atomic import write_atomically


def write_run_page(folder: RunFolder, result: Result, target: Path | None = None) -> None:
    changes = folder.read_changes() or []
    stages = stages_to(result.stage, result.goal)
    epochs = [epoch for epoch in folder.read_metrics() if epoch["stage"] in stages]
    plots = candidate_plots(result) if result.candidates else {}
    compared = result.dense_test_accuracy is not None and not result.unlabelled
    page = render(
        Path(__file__).with_name("run.html"),
        result=result,
        epochs={stage_label(phase): count for phase, count in result.epochs.items()},
        dataset=Path(result.dataset).name,
        paths=HiddenPaths(folder, result),
        tables=headline_tables(result),
        table_note=summary.table_note(result),
        review=result.review and folder.read_review(),
        worth_a_look=worth_a_look(result.review),
        class_images={row["name"]: row["images"] for row in result.by_class},
        compared=compared,
        classes=_class_rows(result, compared),
        changes=[change for change in changes if change.keys() & {"jpeg", "png"}],
        counts=Counter(change["kind"] for change in changes),
        wrong_twice=sum(
            row["images"] - row["correct"] - row["lost"] for row in result.by_class if "lost" in row
        ),
        curves=_curves(epochs, result.metric) if epochs else None,
        candidate_plots={cost: data_uri(figure) for cost, figure in plots.items()},
        candidate_table=candidate_table(folder, result),
    )
    write_atomically(target or folder.report, page)


def headline_tables(result: Result) -> list[tuple[summary.Row, list[summary.Row]]]:
    if result.fit:
        return [*board_tables(result), baseline_table(result)]
    return [] if result.found_nothing else board_tables(result) + summary.tables(result)


def _class_rows(result: Result, compared: bool) -> list[dict[str, Any]]:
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
    return sorted(rows, key=lambda row: (row["change"], row.get("after", {}).get("value", 0)))


def _curves(epochs: list[dict[str, Any]], metric: str) -> dict[str, str]:
    panels = {"loss": ("Training loss", 1), "val_accuracy": (f"Validation {metric}, %", 1)}
    if any(epoch["sparsity"] for epoch in epochs):
        panels["sparsity"] = ("Sparsity, %", 100)
    plots = {}
    for key, (label, scale) in panels.items():
        figure, panel = small_plot("Epoch", label)
        for phase, numbered in itertools.groupby(enumerate(epochs, 1), lambda e: e[1]["phase"]):
            numbers, values = zip(*((n, scale * epoch[key]) for n, epoch in numbered), strict=True)
            panel.plot(numbers, values, ".-", label=stage_label(phase))
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        figure.legend(frameon=False, loc="outside upper right", ncols=3)
        plots[label] = data_uri(figure)
    return plots
