"""A search's candidates as a table, and as a plot of accuracy against time and against size."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prunery.runs.folder import RunFolder
from prunery.runs.report.pages import log_x_axis, small_plot
from prunery.runs.report.summary import ms_text, size_text
from prunery.runs.result import Candidate, Result, delivered_candidate, stage_label

_Row = tuple[str, ...]
_COLOURS = {None: "tab:blue", True: "tab:green", False: "tab:red"}
_FITS = {None: "", True: "yes", False: "no"}
_HEADER = ("Model", "Sparsity", "Time", "File", "Change", "Worst class", "Fits")


def candidate_table(folder: RunFolder, result: Result) -> tuple[_Row, list[_Row]]:
    """The finished models, largest first. The run folder keeps each sound one."""
    rows: list[_Row] = [
        (
            f"{number}. stages/{each['name']}.prunery"
            if result.fit
            else _label_and_file(folder, each["name"]),
            f"{each['sparsity']:.2%}" if "sparsity" in each else "-",
            ms_text(each["latency_ms"]),
            size_text(each["file_bytes"]),
            f"{0 - each['drop']:+.1f}" + f" ± {each['drop_error']:.1f}" * bool(each["drop_error"]),
            f"{0 - each['class_drop']:+.1f}",
            _FITS[each.get("fits")],
        )
        for number, each in enumerate(_largest_first(result), 1)
    ]
    # `fit` has no limit on a class, and too few photos of each to judge one.
    header, *rows = ((*row[:5], *row[5 + bool(result.fit) :]) for row in (_HEADER, *rows))
    return header, rows


def _largest_first(result: Result) -> list[Candidate]:
    settled = [each for each in result.candidates if each["settled"]]
    return sorted(settled, key=lambda each: -each["file_bytes"])


def _label_and_file(folder: RunFolder, name: str) -> str:
    return stage_label(name) + f" (stages/{name}.prunery)" * folder.stage_model(name).exists()


def candidate_plots(result: Result) -> dict[str, Figure]:
    label = f"Change in {result.metric}, points"
    by_time, time = small_plot("Time for an image, ms", label)
    by_size, size = small_plot("File, KB", label)
    baselines = [("dense", result.latency_ms["dense_onnxruntime"], result.bytes_before, 0.0, "o")]
    if result.fit:
        ms, count = result.baseline_latency_ms or 0, result.baseline_file_bytes or 0
        baselines = [("baseline", ms, count, 0.0, "o")]
    elif result.int8_file_bytes and result.int8_test_accuracy is not None:
        change = result.int8_test_accuracy - (result.dense_test_accuracy or 0)
        ms = result.latency_ms["dense_onnxruntime_int8"]
        baselines.append(("dense int8", ms, result.int8_file_bytes, change, "s"))
    for name, ms, count, change, marker in baselines:
        time.plot(ms, change, marker, color="grey", label=name)
        size.plot(count / 1e3, change, marker, color="grey", label=name)
    candidates, limits = result.candidates, result.limits
    chosen = None if result.failure else delivered_candidate(candidates, result.stage)
    for number, each in enumerate(candidates):
        # To either side in turn, since a second try lands on the candidate before it.
        side = 1 if number % 2 else -1
        name = str(each.get("amount", stage_label(each["name"])))
        name = str(_largest_first(result).index(each) + 1) if result.fit else name
        _draw(time, each["latency_ms"], each, name, each is chosen, side)
        _draw(size, each["file_bytes"] / 1e3, each, name, each is chosen, side)
    for panel, limit in (time, limits.max_ms), (size, limits.max_size and limits.max_size / 1e3):
        if limit:
            panel.axvline(limit, ls="--", color="grey")
        if limits.max_drop is not None:
            panel.axhline(-limits.max_drop, ls="--", color="grey")
        if limits.min_accuracy:
            change = limits.min_accuracy - (result.dense_val_accuracy or 0)
            panel.axhline(change, ls="--", color="grey")
        log_x_axis(panel)
    for figure in by_time, by_size:
        figure.legend(frameon=False, loc="outside upper right", ncols=len(baselines))
    return {"time": by_time, "size": by_size}


def _draw(panel: Axes, x: float, candidate: Candidate, name: str, chosen: bool, side: int) -> None:
    colour, change = _COLOURS[candidate.get("fits")], -candidate["drop"]
    if "fits" in candidate:
        panel.annotate(
            name,
            (x, change),
            (8 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            size="small",
        )
    panel.errorbar(
        x,
        change,
        candidate["drop_error"],
        marker="*" if chosen else "o",
        markersize=14 if chosen else 6,
        color=colour,
        markerfacecolor=colour if candidate["settled"] else "white",
        linewidth=1,
    )
