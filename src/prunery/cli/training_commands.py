"""demo, prune and train."""

import time
from argparse import Namespace

from prunery.cli.flags import given_settings
from prunery.cli.output import print_json, print_line, print_table
from prunery.runs.folder import RunFolder, versioned
from prunery.runs.result import Result
from prunery.runs.settings.fit import FitSettings
from prunery.terminal import say
from prunery.train.recipes.recipe import Recipe
from prunery.train.recipes.training import TrainSettings
from prunery_runtime.errors import RunFailedError

DEMO = {"dataset": "fashion-sample", "minutes": 8, "seed": 1}


def demo_command(arguments: Namespace) -> int:
    return _run(FitSettings.parse(DEMO), arguments)


def prune_command(arguments: Namespace) -> int:
    return _run(given_settings(arguments), arguments)


fit_command = train_command = prune_command


def _run(settings: TrainSettings | Recipe | FitSettings, arguments: Namespace) -> int:
    # Loading torch is part of the wait.
    began = time.monotonic()
    from prunery.commands.fit import run_fit
    from prunery.commands.prune import run_prune
    from prunery.commands.train import run_train
    from prunery.runs.report.verdict import require_success

    folder: RunFolder | None
    if isinstance(settings, FitSettings):
        folder = run_fit(settings, arguments.out, began)
    elif isinstance(settings, Recipe):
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
    if result.fit and result.fit["stopped"]:
        return 130
    try:
        require_success(folder, result)
    except RunFailedError as error:
        # Not raised on, since the JSON is still to be printed.
        say(f"Error: {error}")
        return 1
    return 0


def _show(folder: RunFolder, result: Result) -> None:
    from prunery.runs.report.photos import worth_a_look
    from prunery.runs.report.run_page import headline_tables
    from prunery.runs.report.summary import table_note
    from prunery.runs.report.terms import Terms

    texts = []
    for header, rows in headline_tables(result):
        print_line()
        print_table(header, rows)
        texts += [cell for row in (header, *rows) for cell in row]
    if not result.found_nothing:
        texts.append(table_note(result))
        print_line(texts[-1])
    print_line()
    texts += [result.verdict["headline"], *result.verdict["reasons"]]
    for term, meaning in Terms().new_in("\n".join(texts)):
        print_line(f"  {term}: {meaning}")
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
    if found := worth_a_look(result.review):
        print_line(f"The report shows {'; '.join(found.values())}.")
    if not result.failure:
        print_line(f"Model:  {folder.model}")
    print_line(f"Report: {folder.report}")
