"""The verdict's next step, as a command that can be pasted."""

import shlex
from contextlib import suppress
from typing import Any

from prunery.data.opening import check_dataset_name
from prunery.importers.models.build import check_arch
from prunery.runs.folder import RunFolder
from prunery.runs.report.findings import NEW_IMAGES, Step
from prunery.runs.result import NextStep, Result
from prunery.runs.settings.run import RunSettings
from prunery.runs.settings.schema import flag
from prunery_runtime.errors import PruneryError

# `prune` takes a board beside these, but no --max-ram or --max-flash.
_AMOUNTS = ("sparsity", "max_drop", "max_class_drop")
_FOR_THE_BOARD = Step(
    "Prune until it fits the board, whatever that loses.", "again", dict.fromkeys(_AMOUNTS)
)


def next_step(step: Step, settings: RunSettings, folder: RunFolder, result: Result) -> NextStep:
    folder = RunFolder(folder.path.resolve())
    dense = folder.dense_model if result.has_dense_model else folder.model
    if step.changes.keys() & {"max_ram", "max_flash"} and settings.given.keys() & _AMOUNTS:
        step = _FOR_THE_BOARD
    text, commands = step.text, []
    if step.action == "again":
        changes = _changes(step, settings)
        if _is_on_disk(settings):
            commands = [[settings.command, *_flags(settings, changes)]]
            if not changes.keys() & settings.binding():
                commands[0] += ["--out", str(folder.path)]
        else:
            keywords = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            text += f" Call prunery.prune again with {keywords}, and another `out`."
    elif step.action == "bench":
        commands = [["bench", str(folder.path)]]
    elif step.action == "arduino":
        commands = [
            ["export", str(folder.path), "--format", "arduino", "--out", "model_classifier"]
        ]
    elif step.action == "eval" and result.preprocess:
        models = [folder.model] if result.dense_test_accuracy is None else [dense, folder.model]
        commands = [["eval", str(m), "--dataset", NEW_IMAGES, "--split", "all"] for m in models]
    elif step.action == "int8" and result.preprocess and _is_on_disk(settings):
        out = str(folder.path / "dense-int8.onnx")
        flags = ["--quantize", "int8", "--dataset", settings.dataset, "--out", out]
        commands = [["export", str(dense), *flags]]
    command = " && ".join(shlex.join(["prunery", *words]) for words in commands)
    return {"text": text, "command": command or None}


def _changes(step: Step, settings: RunSettings) -> dict[str, Any]:
    values = settings.as_dict()
    doubled = {name: 2 * values[name] or values["epochs"] for name in step.longer}
    changes = {n: v for n, v in step.changes.items() if v is not None or n in settings.given}
    return changes | doubled


def _is_on_disk(settings: RunSettings) -> bool:
    """A module or a Dataset from Python has only its type's name here."""
    with suppress(PruneryError):
        if settings.command != "fit":
            check_arch(settings.arch)
        check_dataset_name(settings.dataset)
        return True
    return False


def _flags(settings: RunSettings, changes: dict[str, Any]) -> list[str]:
    """What the user gave. With no --out, the new settings name a folder of their own."""
    names = [name for name in settings.declared() if name in settings.given or name == "seed"]
    words = []
    for name, value in ({name: getattr(settings, name) for name in names} | changes).items():
        if name in settings.positional:
            words.append(value)
        elif isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value not in (None, ()):
            items = [str(each) for each in value] if isinstance(value, tuple) else [str(value)]
            if name == "image_size":
                items = ["x".join(items)]
            # A word that begins with a dash would be taken for a flag.
            dashed = any(each.startswith("-") for each in items)
            words += [f"{flag(name)}={each}" for each in items] if dashed else [flag(name), *items]
    return words
