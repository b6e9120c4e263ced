"""demo, prune, train and flops."""

from argparse import Namespace

from prunery.cli.flags import given_settings
from prunery.cli.output import print_json, print_line, print_table
from prunery.runs.folder import RunFolder, versioned
from prunery.runs.result import Result
from prunery.runs.settings.train import TrainSettings
from prunery.terminal import say
from prunery.train.recipes.recipe import Recipe
from prunery.train.recipes.registry import settings_for
from prunery_runtime.errors import RunFailedError

_EVERY_DEMO = {"arch": "resnet20", "dataset": "fashion-sample", "batch_size": 64, "seed": 1}
DEMO = _EVERY_DEMO | {"goal": "speed", "epochs": 5, "dense_epochs": 8, "dense_lr": 0.1}
FIRST_DEMO = _EVERY_DEMO | {"sparsity": 0.95, "epochs": 8, "lr": 0.1, "dense_lr": 0.1}
_PAPER_RATES = (0.9, 0.8, 0.7)


def demo_command(arguments: Namespace) -> int:
    from prunery.runs.identity import as_recorded

    first = settings_for("prune", FIRST_DEMO)
    if begun := as_recorded(RunFolder(arguments.out), first, first):
        say(f"{arguments.out} holds an earlier demo. Today's, with --for speed, needs a new --out.")
    return _run(begun or settings_for("prune", DEMO), arguments)


def prune_command(arguments: Namespace) -> int:
    return _run(given_settings(arguments), arguments)


train_command = prune_command


def _run(settings: TrainSettings | Recipe, arguments: Namespace) -> int:
    from prunery.commands.prune import run_prune
    from prunery.commands.train import run_train
    from prunery.runs.report.failures import require_success

    if isinstance(settings, Recipe):
        folder = run_prune(settings, arguments.out)
    else:
        folder = run_train(settings, arguments.out)
    if folder is None:
        return 0
    result = folder.read_result()
    if arguments.json:
        print_json(versioned(result.as_dict()) | {"out": str(folder.path)})
    else:
        _show(folder, result)
    try:
        require_success(folder, result)
    except RunFailedError as error:
        # Not raised on, since the JSON is still to be printed.
        say(f"Error: {error}")
        return 1
    return 0


def _show(folder: RunFolder, result: Result) -> None:
    from prunery.runs.report import summary

    if not result.found_nothing:
        for header, rows in summary.tables(result):
            print_line()
            print_table(header, rows)
        print_line(summary.timing_note(result))
    print_line()
    print_line(result.verdict["headline"])
    for reason in result.verdict["reasons"]:
        print_line(f"  {reason}")
    if step := result.next_step:
        print_line()
        print_line(f"Next: {step['text']}")
        if step["command"]:
            print_line(f"  {step['command']}")
    print_line()
    if not result.failure:
        print_line(f"Model:  {folder.model}")
    print_line(f"Report: {folder.report}")


def flops_command(arguments: Namespace) -> None:
    from prunery.importers.models.resnet import DEPTHS
    from prunery.papers.flops import flops_table

    rows = flops_table(arguments.arch or [f"resnet{depth}" for depth in DEPTHS], _PAPER_RATES)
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
