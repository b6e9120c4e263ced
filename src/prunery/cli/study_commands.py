"""sweep and report."""

import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from prunery.cli.output import print_json, print_line, print_table
from prunery.papers.sweeps.grid import expand
from prunery.runs.folder import RunFolder, runs_under, versioned
from prunery.runs.lost_files import warn_of_losses
from prunery.runs.record import warn_if_unchecked
from prunery.runs.settings.schema import flag
from prunery_runtime.errors import PruneryError, PruneryWarning


def sweep_command(arguments: Namespace) -> int:
    cells = expand(arguments.grid, _overrides(arguments.set, arguments.overrides))
    for name in ("runs_per_gpu", "cpus_per_run"):
        if getattr(arguments, name) != 1 and not arguments.ray:
            warnings.warn(f"{flag(name)} has no effect without --ray.", PruneryWarning, 1)
    from prunery.papers.sweeps.execute import Executor, in_sequence, run_sweep
    from prunery.papers.sweeps.on_ray import on_ray
    from prunery.papers.sweeps.plan import plan_runs

    out = arguments.out or Path("runs", arguments.grid.stem)
    runs = plan_runs(cells, out)
    counts = {
        "runs": sum(not run.is_dense for run in runs),
        "dense_runs": sum(run.is_dense for run in runs),
    }
    if arguments.dry_run:
        listed: list[dict[str, Any]] = [
            {
                "key": r.key,
                "finished": RunFolder(out / r.key).finished,
                "dense": r.dense,
                "settings": r.settings.as_dict(),
            }
            for r in runs
        ]
        if arguments.json:
            print_json(counts | {"plan": listed})
        else:
            rows = [
                (r["key"], "finished" if r["finished"] else "to run", r["settings"]["seed"])
                for r in listed
            ]
            print_table(("Folder", "State", "Seed"), rows, text_columns=2)
            print_line(
                f"{counts['runs']} runs, and {counts['dense_runs']} dense runs that they share."
            )
        return 0
    if RunFolder(out).holds_run:
        raise PruneryError(f"{out} holds a single run. Choose another --out.")
    _refuse_strangers_report(out)
    executor: Executor = in_sequence
    if arguments.ray:
        executor = partial(
            on_ray,
            address=arguments.ray,
            runs_per_gpu=arguments.runs_per_gpu,
            cpus_per_run=arguments.cpus_per_run,
        )
    tally = run_sweep(runs, out, executor)
    _report_study([out], out, arguments.json, counts | tally)
    if not arguments.json:
        print_line(", ".join(f"{len(keys)} {state}" for state, keys in tally.items()) + ".")
    return 1 if tally["failed"] else 0


def _overrides(pairs: list[str], flags: list[str]) -> dict[str, str]:
    """From `--set name=value`, and from flags as `prune` and `train` take them."""
    values: dict[str, list[str]] = {}
    name = None
    for word in flags:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            values[name] = [value] if value else []
        elif name is None:
            raise PruneryError(f"`prunery sweep` does not take {word}.")
        else:
            values[name].append(word)
    overrides = {
        name if words else name.removeprefix("no-"): ",".join(words)
        or str(not name.startswith("no-"))
        for name, words in values.items()
    }
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise PruneryError(f"--set takes NAME=VALUE, not {malformed[0]!r}.")
    return overrides | dict(pair.split("=", 1) for pair in pairs)


def report_command(arguments: Namespace) -> None:
    first = RunFolder(arguments.folders[0])
    if len(arguments.folders) == 1 and first.holds_run:
        from prunery.runs.report.run_page import write_run_page

        result, target = first.read_result(), RunFolder(arguments.out or first.path)
        page = target.report
        if target.path.resolve() != first.path.resolve():
            _refuse_strangers_report(target.path)
        warn_if_unchecked(first)
        warn_of_losses(first, result)
        write_run_page(first, result, page)
        if arguments.json:
            print_json(versioned(result.as_dict()) | {"report": str(page)})
        else:
            print_line(f"Report: {page}")
        return
    out = arguments.out or (first.path.parent / "report" if first.holds_run else first.path)
    _refuse_strangers_report(out)
    _report_study(arguments.folders, out, arguments.json, {})


def _refuse_strangers_report(out: Path) -> None:
    folder = RunFolder(out)
    if folder.holds_run:
        raise PruneryError(
            f"{out} holds a run, whose own report would be lost. Choose another --out."
        )
    ours = (out / "refused.csv").exists() or (
        folder.report.is_file() and b"prunery" in folder.report.read_bytes()
    )
    for name in () if ours else ("report.html", "report.md", "report.tex", "cells.csv"):
        if (out / name).exists():
            raise PruneryError(f"The report would overwrite {out / name}. Choose another --out.")


def _report_study(folders: list[Path], out: Path, as_json: bool, extra: dict[str, Any]) -> None:
    from prunery.papers.studies.study_page import write_study

    tables, page = write_study(folders, out), RunFolder(out).report
    warn_if_unchecked(*(run for folder in folders for run in runs_under(folder)))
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
