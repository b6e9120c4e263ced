"""The report of many runs: one page, and its tables in three more formats."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from prunery.papers.studies.admission import admit_runs
from prunery.papers.studies.cells import Cell, group_cells
from prunery.papers.studies.margins import DAMAGED_BELOW, INTACT_ABOVE, Margin, find_margins
from prunery.papers.studies.study_tables import study_tables
from prunery.papers.studies.tables import Table, as_csv, as_latex, as_markdown
from prunery.runs.folder import check_report_folder
from prunery.runs.report.comparison import Comparison
from prunery.runs.report.comparison_page import side_by_side
from prunery.runs.report.pages import data_uri, new_plot, plain, render
from prunery_runtime.atomic import write_atomically


def write_study(folders: Sequence[Path], out: Path, comparison: Comparison | None) -> list[Table]:
    """The page opens with the `comparison`, if there is one."""
    check_report_folder(out)
    admitted, refused = admit_runs(folders)
    cells = group_cells(admitted)
    margins = find_margins(cells)
    tables = study_tables(cells, margins, refused)
    for table in tables:
        write_atomically(out / f"{table.name}.csv", as_csv(table))
    shown = [table.without_empty_columns() for table in tables if table.rows]
    for suffix, as_text in (("md", as_markdown), ("tex", as_latex)):
        write_atomically(
            out / f"report.{suffix}", "\n".join(map(as_text, shown)).encode(errors="replace")
        )
    plots = _accuracy_plots(cells) + ([_margin_plot(margins)] if margins else [])
    page = render(
        Path(__file__).with_name("study.html"),
        name=out.resolve().name,
        admitted=len(admitted),
        refused=len(refused),
        tables=shown,
        plots=plots,
        side_by_side=comparison and side_by_side(comparison),
    )
    write_atomically(out / "report.html", page)
    return tables


def _accuracy_plots(cells: Sequence[Cell]) -> list[str]:
    panels: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        arch, dataset, criterion, sparsity, protocol = cell.condition
        if sparsity is not None:
            panels[", ".join(filter(None, (arch, dataset, criterion, protocol)))][cell.arm].append(
                cell
            )
    plots = []
    for title, arms in panels.items():
        figure, (axes,) = new_plot(("Sparsity", "Test accuracy, %"))
        kept: set[float] = set()
        for arm, line in arms.items():
            xs = [1 - (cell.condition.sparsity or 0) for cell in line]
            spread = [cell.deviation or 0 for cell in line]
            axes.errorbar(
                xs, [cell.mean for cell in line], spread, fmt="o-", capsize=3, label=plain(arm)
            )
            kept.update(xs)
        # A log axis cannot find its own limits round a single sparsity.
        axes.set_xlim(max(kept) * 1.25, min(kept) / 1.25)
        axes.set(xscale="log", title=plain(title))
        axes.set_xticks(sorted(kept), [f"{1 - each:g}" for each in sorted(kept)])
        axes.minorticks_off()
        axes.legend(frameon=False)
        plots.append(data_uri(figure))
    return plots


def _margin_plot(margins: Sequence[Margin]) -> str:
    figure, (axes,) = new_plot(("Accuracy of iterative pruning, %", "Margin, points"))
    for method in dict.fromkeys(margin.arm.method for margin in margins):
        points = [m for m in margins if m.arm.method == method and not m.at_chance]
        axes.plot([m.baseline.mean for m in points], [m.points for m in points], "o", label=method)
    axes.axhline(0, color="grey")
    for edge in (DAMAGED_BELOW, INTACT_ABOVE):
        axes.axvline(edge, color="grey", ls=":")
    axes.set_title("Margin against baseline")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return data_uri(figure)
