"""The models that a run with a goal passed: accuracy against time and against size."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from prunery.runs.report.budgets import delivered_point
from prunery.runs.report.pages import data_uri, new_plot
from prunery.runs.report.summary import ms_text, size_text
from prunery.runs.result import Goal, Point, Result

_COLOURS = {None: "tab:blue", True: "tab:green", False: "tab:red"}
_FITS = {None: "", True: "yes", False: "no"}
DESCENT_HEADER = ("Model", "Sparsity", "Time", "File", "Change", "Worst class", "Fits")


def descent_rows(goal: Goal) -> list[tuple[str, ...]]:
    """The finished models, of which the run folder keeps each sound one."""
    settled = sorted((p for p in goal["points"] if p["settled"]), key=lambda p: -p["cost_kept"])
    return [
        (
            point["name"] if "fault" in point else f"stages/{point['name']}.prunery",
            f"{point['sparsity']:.2%}",
            ms_text(point["latency_ms"]),
            size_text(point["file_bytes"]),
            f"{0 - point['counted_drop']:+.1f} ± {point['drop_error']:.1f}",
            f"{0 - point['class_drop']:+.1f}",
            _FITS[point.get("fits")],
        )
        for point in settled
    ]


def descent_plot(result: Result, goal: Goal) -> str:
    label = f"Change in {result.measure}, points"
    figure, (time, size) = new_plot(("Time for an image, ms", label), ("File, KB", label))
    rivals = [("dense", result.latency_ms["dense_onnxruntime"], result.bytes_before, 0.0, "o")]
    if result.int8_file_bytes and result.int8_test_accuracy is not None:
        change = result.int8_test_accuracy - (result.dense_test_accuracy or 0)
        ms = result.latency_ms["dense_onnxruntime_int8"]
        rivals.append(("dense int8", ms, result.int8_file_bytes, change, "s"))
    for name, ms, count, change, marker in rivals:
        time.plot(ms, change, marker, color="grey", label=name)
        size.plot(count / 1e3, change, marker, color="grey")
    chosen = None if result.failure else delivered_point(goal)
    for point in goal["points"]:
        _draw(time, point["latency_ms"], point, point is chosen)
        _draw(size, point["file_bytes"] / 1e3, point, point is chosen)
    for panel, limit in (time, goal["max_ms"]), (size, goal["max_size"] and goal["max_size"] / 1e3):
        if limit:
            panel.axvline(limit, ls="--", color="grey")
        if goal["max_drop"] is not None:
            panel.axhline(-goal["max_drop"], ls="--", color="grey")
        panel.set_xscale("log")
        low, high = panel.get_xlim()
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
        panel.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:,g}"))
        panel.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(frameon=False, loc="outside upper right", ncols=len(rivals))
    return data_uri(figure)


def _draw(panel: Axes, x: float, point: Point, chosen: bool) -> None:
    colour = _COLOURS[point.get("fits")]
    if "fits" in point and point["name"].startswith("leg-"):
        # Odd legs to the left, since a second try lands on the leg before it.
        number = point["name"].removeprefix("leg-")
        aside = (-11 if int(number) % 2 else 11, 0)
        place = x, -point["counted_drop"]
        panel.annotate(number, place, aside, textcoords="offset points", ha="center", va="center")
    panel.errorbar(
        x,
        -point["counted_drop"],
        point["drop_error"],
        marker="*" if chosen else "o",
        markersize=14 if chosen else 6,
        color=colour,
        markerfacecolor=colour if point["settled"] else "white",
        linewidth=1,
    )
