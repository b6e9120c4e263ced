"""sweep, flops, and the study of many runs."""

import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prunery.cli.output import print_json, print_line, print_table
from prunery.papers.sweeps.grid import expand, read_overrides
from prunery.runs.folder import RunFolder
from prunery.runs.settings.schema import flag
from prunery_runtime.errors import PruneryWarning

if TYPE_CHECKING:
    from prunery.runs.report.comparison import Comparison


def sweep_command(arguments: Namespace) -> int:
    cells = expand(arguments.grid, read_overrides(arguments.set, arguments.overrides))
    on_each_node = {name: getattr(arguments, name) for name in ("runs_per_gpu", "cpus_per_run")}
    for name, count in on_each_node.items():
        if count != 1 and not arguments.ray:
            warnings.warn(f"{flag(name)} has no effect without --ray.", PruneryWarning, 1)
    from prunery.papers.sweeps.execute import in_sequence, run_sweep
    from prunery.papers.sweeps.on_ray import on_ray
    from prunery.papers.sweeps.plan import plan_runs

    out, runs = arguments.out or Path("runs", arguments.grid.stem), plan_runs(cells)
    dense_runs = sum(run.is_dense for run in runs)
    counts = {"runs": len(runs) - dense_runs, "dense_runs": dense_runs}
    if arguments.dry_run:
        _show_plan([run.listing(out) for run in runs], counts, arguments.json)
        return 0
    ray = partial(on_ray, address=arguments.ray, **on_each_node)
    tally = run_sweep(runs, out, ray if arguments.ray else in_sequence)
    report_study([out], out, arguments.json, counts | tally)
    if not arguments.json:
        print_line(", ".join(f"{len(keys)} {state}" for state, keys in tally.items()) + ".")
    return 1 if tally["failed"] else 0


def _show_plan(plan: list[dict[str, Any]], counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        print_json(counts | {"plan": plan})
        return
    rows = [
        (r["key"], "finished" if r["finished"] else "to run", r["settings"]["seed"]) for r in plan
    ]
    print_table(("Folder", "State", "Seed"), rows, text_columns=2)
    print_line(f"{counts['runs']} runs, and {counts['dense_runs']} dense runs that they share.")


def report_study(
    folders: list[Path],
    out: Path,
    as_json: bool,
    extra: dict[str, Any],
    comparison: "Comparison | None" = None,
) -> None:
    from prunery.papers.studies.study_page import write_study

    tables, page = write_study(folders, out, comparison), RunFolder(out).report
    if as_json:
        records = {
            t.name: [dict(zip(t.header, row, strict=True)) for row in t.rows] for t in tables
        }
        print_json(extra | records | {"report": str(page)})
        return
    for table in (each.without_empty_columns() for each in tables if each.rows):
        print_line(table.title)
        print_table(
            table.header, table.text_rows(), sum(isinstance(entry, str) for entry in table.rows[0])
        )
        print_line()
    print_line(f"Report: {page}")


def flops_command(arguments: Namespace) -> None:
    from prunery.papers.flops import flops_table

    rows = flops_table(arguments.arch)
    if arguments.json:
        print_json(rows)
        return
    dense = {row["arch"]: row["true_macs"] for row in rows if row["rate"] == 1}
    lines = []
    for row in rows:
        counts = (row["paper_macs"], row["true_macs"])
        cells = [text for n in counts for text in (f"{n:,}", f"{1 - n / dense[row['arch']]:.2%}")]
        lines.append([row["arch"], row["rate"], *cells])
    print_table(("Model", "Rate", "Paper's MACs", "Cut", "True MACs", "Cut"), lines)
    print_line("For 32x32 images. Fewer MACs is not a speed-up: `prunery bench` measures that.")
