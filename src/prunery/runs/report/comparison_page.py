"""The page of a comparison, and its plot of accuracy against time and against size."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from prunery.runs.report.comparison import METHOD, Comparison
from prunery.runs.report.pages import PHONE_PANEL_INCHES, data_uri, log_x_axis, new_plot, render
from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import name_some

_COSTS = ("Time for an image, ms", "File, KB")
_SHAPES = "os^Dvph"
# As shares of a panel's width and height: the room that a label takes.
_LABEL_ROOM = (0.06, 0.05)


def write_comparison_page(comparison: Comparison, target: Path) -> None:
    template = Path(__file__).with_name("comparison.html")
    write_atomically(target, render(template, side_by_side=side_by_side(comparison)))


def side_by_side(comparison: Comparison) -> dict[str, Any]:
    """What templates/side_by_side.html shows."""
    header, rows = comparison.table()
    failed = [bool(run.failure) for run in comparison.runs.values()]
    return {
        "header": header,
        "rows": list(zip(rows, failed, strict=True)),
        "warnings": comparison.warnings(),
        "notes": [METHOD, *comparison.notes()],
        "metrics": comparison.metrics,
        "plot": data_uri(comparison_plot(comparison)),
        "phone_plot": data_uri(comparison_plot(comparison, for_phone=True)),
    }


def comparison_plot(comparison: Comparison, *, for_phone: bool = False) -> Figure:
    """Agreement never shares an axis with accuracy."""
    panels = [(metric, cost) for metric in comparison.metrics for cost in _COSTS]
    labels = [(cost, f"Test {metric}, %") for metric, cost in panels]
    figure, axes = new_plot(*labels, columns=1 if for_phone else len(_COSTS))
    if for_phone:
        width, height = PHONE_PANEL_INCHES
        figure.set_size_inches(width, height * len(panels))
    for panel, (metric, cost) in zip(axes, panels, strict=True):
        points = {}
        for number, run in comparison.runs.items():
            if run.result.metric == metric:
                x = run.ms if cost == _COSTS[0] else run.result.file_bytes / 1e3
                points[number] = x, run.result.test_accuracy
                _draw(panel, comparison, number, x)
        # Wide enough for two ticks, and for a timing's noise not to look like a gap.
        panel.update_datalim([(x * by, y) for x, y in points.values() for by in (0.5, 2)])
        log_x_axis(panel)
        _label(panel, points)
    _add_legend(figure, comparison, columns=3 if for_phone else 8)
    return figure


def _style(comparison: Comparison, test_set: str | None, processor: str | None) -> dict[str, Any]:
    shape = list(comparison.processors).index(processor) if processor else 0
    colour = f"C{list(comparison.test_sets).index(test_set)}" if test_set else "grey"
    return {"color": colour, "marker": _SHAPES[shape % len(_SHAPES)], "linestyle": ""}


def _draw(panel: Axes, comparison: Comparison, number: int, x: float) -> None:
    run = comparison.runs[number]
    style = _style(comparison, comparison.test_set_of(number), comparison.processor_of(number))
    panel.vlines(x, *run.interval, color=style["color"], linewidth=1)
    face = "white" if run.failure else style["color"]
    panel.plot(x, run.result.test_accuracy, markerfacecolor=face, **style)


def _label(panel: Axes, points: dict[int, tuple[float, float]]) -> None:
    """Runs that land on one another, as seeds do, share a label."""
    panel.autoscale_view()
    to_shares = panel.transScale + panel.transLimits
    places = {number: to_shares.transform(point) for number, point in points.items()}
    groups: dict[int, list[int]] = {}
    for number, place in places.items():
        near = (first for first in groups if np.all(abs(place - places[first]) < _LABEL_ROOM))
        groups.setdefault(next(near, number), []).append(number)
    for numbers in groups.values():
        rightmost = max(points[number] for number in numbers)
        text = name_some(numbers, 4)
        panel.annotate(text, rightmost, (6, 0), textcoords="offset points", va="center")


def _add_legend(figure: Figure, comparison: Comparison, columns: int) -> None:
    keys = []
    if len(comparison.test_sets) > 1:
        keys += [(name, _style(comparison, name, None)) for name in comparison.test_sets]
    if len(comparison.processors) > 1:
        keys += [(name, _style(comparison, None, name)) for name in comparison.processors]
    if any(run.failure for run in comparison.runs.values()):
        keys.append(("failed", _style(comparison, None, None) | {"markerfacecolor": "white"}))
    if keys:
        handles = [Line2D([], [], label=name, **style) for name, style in keys]
        figure.legend(handles=handles, frameon=False, loc="outside upper right", ncols=columns)
