"""eval."""

import sys
from argparse import Namespace
from contextlib import nullcontext, redirect_stdout
from typing import Any

from prunery.cli.model_argument import model_file
from prunery.cli.output import print_json, print_line, print_table
from prunery.cli.record_files import RecordFiles
from prunery.commands.evaluate import evaluate

_MISTAKES_SHOWN = 10


def eval_command(arguments: Namespace) -> None:
    files = RecordFiles(arguments)
    with model_file(arguments, arguments.model) as model:
        scores = evaluate(model, arguments.dataset, arguments.split, arguments.threads)
    if arguments.json:
        print_json(scores)
    else:
        with redirect_stdout(sys.stderr) if files.take_stdout else nullcontext():
            _print_scores(scores)
            if scores["wrong"] and not files.take_stdout:
                _print_mistakes(scores["wrong"], files.are_asked_for)
    files.begin(("image", "label", "answer", "probability", "sure"))
    files.add(scores["wrong"])
    files.finish()


def _print_scores(scores: dict[str, Any]) -> None:
    rows = [
        (
            row["name"],
            row["images"],
            f"{row['correct'] / row['images']:.1%}" if row["images"] else "absent",
        )
        for row in scores["by_class"]
    ]
    print_table(("Class", "Images", "Accuracy"), rows)
    print_line(
        f"Accuracy: {scores['accuracy']:.2f}% on {scores['images']:,} images "
        f"(--split {scores['split']})"
    )
    if scores["drawn"]:
        how = "held out of training" if scores["held_out"] else "drawn from the dataset"
        print_line(f"These were {how}. --split all scores every image.")
    sure, rest = scores["images"] - scores["not_sure"], ""
    if sure and scores["not_sure"]:
        right = sure - sum(each["sure"] for each in scores["wrong"])
        rest = f" Of the other {sure:,}, {right / sure:.2%} are right."
    print_line(f"Not sure: {scores['not_sure']:,} of the answers.{rest}")


def _print_mistakes(wrong: list[dict[str, Any]], are_written: bool) -> None:
    rows = [
        (
            each["image"],
            each["label"],
            each["answer"] + ("" if each["sure"] else " (not sure)"),
            f"{each['probability']:.1%}",
        )
        for each in wrong[:_MISTAKES_SHOWN]
    ]
    print_line()
    print_table(("Mistaken image", "Label", "Answer", "Probability"), rows, text_columns=3)
    if len(wrong) > len(rows):
        advice = "" if are_written else " --csv FILE lists them all."
        print_line(f"These are the surest {len(rows)} of {len(wrong):,} mistakes.{advice}")
