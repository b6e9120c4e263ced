"""A search's candidates as a table, and as plots of accuracy against each cost."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prunery.runs.folder import RunFolder
from prunery.runs.limits import cost_of
from prunery.runs.report.pages import log_x_axis, small_plot
from prunery.runs.report.summary import estimate_text, ms_text, size_text
from prunery.runs.result import Candidate, Result, delivered_candidate, stage_label

_Row = tuple[str, ...]
_COLOURS = {None: "tab:blue", True: "tab:green", False: "tab:red"}
_FITS = {None: "", True: "yes", False: "no"}
# By goal: a cost's heading, and its axis with the unit of that.
_HERE = {"speed": ("Time", "Time for an image, ms", 1), "size": ("File", "File, KB", 1e3)}
_ON_A_BOARD = {
    "speed": ("Time", "Estimated time on the board, ms", 1),
    "ram": ("RAM", "RAM, KB", 1e3),
    "flash": ("Flash", "Flash, KB", 1e3),
}


def candidate_table(folder: RunFolder, result: Result) -> tuple[_Row, list[_Row]]:
    """The finished models, largest first. The run folder keeps each sound one."""
    costs = _ON_A_BOARD if result.limits.target else _HERE
    time_text = estimate_text if result.limits.target else ms_text
    header = ("Model", "Sparsity", *(each[0] for each in costs.values()), "Change")
    rows: list[_Row] = [
        (
            f"{number}. stages/{each['name']}.prunery"
            if result.fit
            else _label_and_file(folder, each["name"]),
            f"{each['sparsity']:.2%}" if "sparsity" in each else "-",
            *((time_text if g == "speed" else size_text)(cost_of(each, g)) for g in costs),
            f"{0 - each['drop']:+.1f}" + f" ± {each['drop_error']:.1f}" * bool(each["drop_error"]),
            f"{0 - each['class_drop']:+.1f}",
            _FITS[each.get("fits")],
        )
        for number, each in enumerate(_largest_first(result), 1)
    ]
    # `fit` has no limit on a class, and too few photos of each to judge one.
    every = [(*header, "Worst class", "Fits"), *rows]
    header, *rows = ((*row[:-2], *row[-1 if result.fit else -2 :]) for row in every)
    return header, rows


def _largest_first(result: Result) -> list[Candidate]:
    settled = [each for each in result.candidates if each["settled"]]
    return sorted(settled, key=lambda each: -each["file_bytes"])


def _label_and_file(folder: RunFolder, name: str) -> str:
    return stage_label(name) + f" (stages/{name}.prunery)" * folder.stage_model(name).exists()


def candidate_plots(result: Result) -> dict[str, Figure]:
    candidates, limits, figures = result.candidates, result.limits, {}
    chosen = None if result.failure else delivered_candidate(candidates, result.stage)
    baselines = [] if limits.target else _baselines(result)
    for goal, (heading, axis, unit) in (_ON_A_BOARD if limits.target else _HERE).items():
        figure, panel = small_plot(axis, f"Change in {result.metric}, points")
        for name, ms, count, change, marker in baselines:
            panel.plot(
                (ms if goal == "speed" else count) / unit, change, marker, color="grey", label=name
            )
        for number, each in enumerate(candidates):
            # To either side in turn, since a second try lands on the candidate before it.
            side = 1 if number % 2 else -1
            name = str(each.get("amount", stage_label(each["name"])))
            name = str(_largest_first(result).index(each) + 1) if result.fit else name
            _draw(panel, cost_of(each, goal) / unit, each, name, each is chosen, side)
        if goal in limits.on_cost:
            panel.axvline(limits.on_cost[goal] / unit, ls="--", color="grey")
        if limits.max_drop is not None:
            panel.axhline(-limits.max_drop, ls="--", color="grey")
        if limits.min_accuracy:
            change = limits.min_accuracy - (result.dense_val_accuracy or 0)
            panel.axhline(change, ls="--", color="grey")
        log_x_axis(panel)
        if baselines:
            figure.legend(frameon=False, loc="outside upper right", ncols=len(baselines))
        figures["size" if goal == "size" else heading.lower()] = figure
    return figures


def _baselines(result: Result) -> list[tuple[str, float, int, float, str]]:
    """Each one's name, time, bytes, change in accuracy and marker."""
    if result.fit:
        ms, count = result.baseline_latency_ms or 0, result.baseline_file_bytes or 0
        return [("baseline", ms, count, 0.0, "o")]
    baselines = [("dense", result.latency_ms["dense_onnxruntime"], result.bytes_before, 0.0, "o")]
    if result.int8_file_bytes and result.int8_test_accuracy is not None:
        change = result.int8_test_accuracy - (result.dense_test_accuracy or 0)
        ms = result.latency_ms["dense_onnxruntime_int8"]
        baselines.append(("dense int8", ms, result.int8_file_bytes, change, "s"))
    return baselines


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
