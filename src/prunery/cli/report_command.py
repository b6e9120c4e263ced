"""report: the page of one run, runs side by side, or the papers' study of them."""

import warnings
from argparse import Namespace
from pathlib import Path

from prunery.cli.output import print_json, print_line, print_table
from prunery.runs.folder import RunFolder, check_report_folder, runs_under, versioned
from prunery.runs.lost_files import warn_of_losses
from prunery.runs.report.compared_runs import ComparedRun, find_runs, is_fit_run
from prunery.runs.report.comparison import METHOD, Comparison
from prunery.runs.report.comparison_page import write_comparison_page
from prunery.runs.report.run_page import write_run_page
from prunery.runs.report.terms import Terms
from prunery.train.recipes.registry import is_from_a_paper
from prunery_runtime.errors import PruneryError, PruneryWarning

_SWEEP_MANIFEST = "sweep.json"


def report_command(arguments: Namespace) -> None:
    folders, first = arguments.folders, RunFolder(arguments.folders[0])
    if len(folders) == 1 and first.holds_run and not arguments.study:
        _report_run(first, RunFolder(arguments.out or first.path), arguments.json)
        return
    out = arguments.out or (first.path.parent / "report" if first.holds_run else first.path)
    check_report_folder(out)
    if all(map(_is_only_a_sweep, folders)):
        _report_study(folders, out, arguments.json, None)
        return
    runs, left_out = find_runs(folders)
    comparison = Comparison(runs, left_out) if runs else None
    if arguments.study or _calls_for_a_study(folders, runs):
        _report_study(folders, out, arguments.json, comparison)
    elif comparison:
        _report_comparison(comparison, out, arguments.json)
    else:
        raise PruneryError(f"There is nothing to compare. {' '.join(left_out.values())}")


def _is_only_a_sweep(folder: Path) -> bool:
    return (folder / _SWEEP_MANIFEST).is_file() and not any(map(is_fit_run, runs_under(folder)))


def _calls_for_a_study(folders: list[Path], runs: list[ComparedRun]) -> bool:
    has_sweep = any(any(folder.rglob(_SWEEP_MANIFEST)) for folder in folders)
    return has_sweep or any(is_from_a_paper(run.result.command, run.result.recipe) for run in runs)


def _report_run(folder: RunFolder, target: RunFolder, as_json: bool) -> None:
    result = folder.read_result()
    if target.path.resolve() != folder.path.resolve():
        check_report_folder(target.path)
    warn_of_losses(folder, result)
    write_run_page(folder, result, target.report)
    if as_json:
        print_json(versioned(result.as_dict()) | {"report": str(target.report)})
    else:
        print_line(f"Report: {target.report}")


def _report_comparison(comparison: Comparison, out: Path, as_json: bool) -> None:
    page = RunFolder(out).report
    write_comparison_page(comparison, page)
    if (out / "cells.csv").exists():
        message = f"The tables in {out} are an earlier study's. Give --study to write them again."
        warnings.warn(message, PruneryWarning, stacklevel=2)
    if as_json:
        print_json(comparison.as_dict() | {"report": str(page)})
    else:
        _show(comparison)
        print_line(f"Report: {page}")


def _report_study(
    folders: list[Path], out: Path, as_json: bool, comparison: Comparison | None
) -> None:
    from prunery.cli.paper_commands import report_study

    if comparison and not as_json:
        _show(comparison)
    report_study(folders, out, as_json, comparison.as_dict() if comparison else {}, comparison)


def _show(comparison: Comparison) -> None:
    header, rows = comparison.table()
    # The models go below the table, which would not fit in 80 columns with them.
    titles, *figures = ([name, *rest] for name, _model, *rest in (header, *rows))
    print_table(titles, figures)
    models = [f"{number}. {run.model}" for number, run in comparison.runs.items()]
    paragraphs = [models, comparison.warnings(), [METHOD, *comparison.notes()]]
    terms = Terms().new_in("\n".join(line for each in paragraphs for line in each))
    for paragraph in *paragraphs, [f"  {term}: {meaning}" for term, meaning in terms]:
        if paragraph:
            print_line()
        for line in paragraph:
            print_line(line)
    print_line()
