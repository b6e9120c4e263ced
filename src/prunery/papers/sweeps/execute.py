"""Running a sweep: what is left to do, one run of it, and all of it in sequence."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from prunery.commands.prune import run_prune
from prunery.commands.train import run_train
from prunery.papers.sweeps.grid import Manifest
from prunery.papers.sweeps.plan import Run
from prunery.runs.claim import locked
from prunery.runs.folder import RunFolder, check_report_folder
from prunery.runs.lost_files import lost_files
from prunery.runs.record import names_given
from prunery.runs.report.verdict import failures, require_success
from prunery.terminal import say
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.errors import PruneryError, RunBusyError

# Each run with the reason that it failed, or None, as it ends.
Outcomes = Iterator[tuple[Run, str | None]]
Executor = Callable[[Sequence[Run], Path], Outcomes]
DENSE_FAILED = "its dense run failed"


def run_sweep(runs: Sequence[Run], out: Path, executor: Executor) -> dict[str, list[str]]:
    """The keys of the runs that were skipped, that finished, and that failed."""
    if RunFolder(out).holds_run:
        raise PruneryError(f"{out} holds a single run. Choose another --out.")
    check_report_folder(out)
    with locked(out):
        manifest = Manifest(out)
        for run in runs:
            if not run.is_dense:
                manifest.runs[run.key] = {
                    "command": run.request.command,
                    "dense": run.dense,
                    "settings": run.planned,
                    "given": names_given(run.request),
                }
        manifest.write()
        whole = {run.key: _is_whole(RunFolder(out / run.key)) for run in runs}
        left = [run for run in runs if not whole[run.key]]
        tally: dict[str, list[str]] = {"finished": [], "failed": []}
        for number, (run, failure) in enumerate(executor(left, out.resolve()) if left else (), 1):
            manifest.failures.pop(run.key, None)
            manifest.failures |= {run.key: failure} if failure else {}
            manifest.write()
            tally["failed" if failure else "finished"].append(run.key)
            ending = f"failed: {failure}" if failure else "finished"
            say(f"[{number}/{len(left)}] {run.key} {ending}")
    return tally | {"skipped": [key for key in whole if whole[key]]}


def _is_whole(folder: RunFolder) -> bool:
    """A quick look. The job itself looks closer, and builds again what a finished run has lost."""
    try:
        result = folder.read_result()
        return not lost_files(folder, result) and not any(failures(result))
    except (PruneryError, OSError):
        return False


def attempt(run: Run, out: Path) -> str | None:
    """Run or resume one run. A failure comes back as its reason, and stops nothing else."""
    folder = RunFolder(out / run.key)
    try:
        dense = RunFolder(out / run.dense) if run.dense else None
        if dense and (not dense.finished or dense.read_result().failure):
            return DENSE_FAILED
        request = run.request.fixing(weights=str(dense.path)) if dense else run.request
        if isinstance(request, TrainSettings):
            run_train(request, folder.path)
        else:
            run_prune(request, folder.path)
        require_success(folder, folder.read_result())
    except RunBusyError:
        raise
    except PruneryError as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return None


def in_sequence(runs: Sequence[Run], out: Path) -> Outcomes:
    for run in runs:
        try:
            yield run, attempt(run, out)
        except RunBusyError as error:
            yield run, str(error)
