"""export --format c and arduino: the files, and what they take."""

import warnings
from argparse import Namespace
from typing import Any, NamedTuple

from prunery.compress.on_board import board_figures
from prunery.data.split_record import run_of
from prunery.export.arduino.library import arduino_library, library_name
from prunery.export.board.board_export import board_export
from prunery.export.board.program import BoardProgram
from prunery.export.facts import fitting_words
from prunery.export.portable.c_export import c_export
from prunery.runs.boards import ANY_BOARD
from prunery.runs.limits import Limits
from prunery.runs.report.summary import estimate_text, size_text
from prunery_runtime.errors import PruneryWarning
from prunery_runtime.graph.model_file import ModelFile

_FULLEST_SHOWN = 3


class Folder(NamedTuple):
    files: dict[str, bytes]
    figures: dict[str, Any]
    notes: list[str]


def c_folder(arguments: Namespace, model: ModelFile) -> Folder:
    name, limits = "model" if arguments.name is None else arguments.name, _limits(arguments)
    if arguments.format == "arduino":
        files, figures, notes = _for_a_board(model, name, limits)
        notes.append(
            "Put the folder in your sketchbook's libraries/, PlatformIO's lib/ or ESP-IDF's "
            f"components/, and include {library_name(name)}.h."
        )
        return Folder(arduino_library(model, name, files), figures, notes)
    if limits.target or arguments.board == "other":
        return _for_a_board(model, name, limits)
    return _for_any_processor(model, name)


def _limits(arguments: Namespace) -> Limits:
    """Those of --board, or else of the run that made the model."""
    if arguments.board:
        named = arguments.board not in ("other", "none")
        return Limits.of({"board": arguments.board}) if named else Limits()
    run = run_of(arguments.model)
    return run.read_result().limits if run and run.finished else Limits()


def _for_any_processor(model: ModelFile, name: str) -> Folder:
    export = c_export(model, name)
    flash = export.table_bytes + export.code_bytes
    unpacked = f", and one layer's unpacked weights, of up to {size_text(export.unpacked_bytes)}"
    figures = {"flash_bytes": flash, "table_bytes": export.table_bytes}
    notes = [
        f"Flash: about {size_text(flash)} on a Cortex-M, of which tables are "
        f"{size_text(export.table_bytes)} and the rest is code.",
        f"RAM: {size_text(export.arena_bytes)} for the arena, and under 1 KB of stack. The arena "
        f"holds whole layers' outputs{unpacked * bool(export.unpacked_bytes)}.",
        "For a microcontroller, --board writes code that needs far less RAM.",
    ]
    notes += [fitting_words(model)] if model.preprocess else []
    return Folder(export.files, figures | {"ram_bytes": export.arena_bytes}, notes)


def _for_a_board(model: ModelFile, name: str, limits: Limits) -> Folder:
    program, board = BoardProgram(model), limits.target or ANY_BOARD
    figures = board_figures(program, board)
    held = program.fullest()
    largest = (f"{step.name} {size_text(count)}" for step, count in held[:_FULLEST_SHOWN])
    notes = [
        f"Flash: at most {size_text(program.flash_bytes)}, of which tables are "
        f"{size_text(program.table_bytes)} and the rest is code.",
        f"RAM: at most {size_text(program.ram_bytes)} with the stack, beside the camera's frame. "
        f"At its fullest it holds rows of {len(held)} layers' outputs: {', '.join(largest)}.",
        f"Time: an estimated {figures['board_instructions'] / 1e6:.3g} million instructions, or "
        f"{estimate_text(figures['board_ms'])} on {board.label} at {board.megahertz} MHz.",
    ]
    needs = (
        ("RAM", program.ram_bytes, limits.max_ram),
        ("flash", program.flash_bytes, limits.max_flash),
    )
    over = [(what, most) for what, count, most in needs if most and count > most]
    for what, most in over:
        warnings.warn(
            f"It does not fit: {board.label} has {size_text(most)} of {what} for the model. "
            "Give `fit` or `prune` the board, and they make one that does.",
            PruneryWarning,
            1,
        )
    fits = {"fits": not over} if limits.target else {}
    sizes = {"table_bytes": program.table_bytes, "arena_bytes": program.arena_bytes}
    return Folder(board_export(program, name), {**figures, **sizes, **fits}, notes)
