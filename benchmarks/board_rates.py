"""Fits the boards' cost model to instructions that QEMU counts, and sizes each kernel's code.

python -m benchmarks.board_rates MODEL...

It prints the tables of prunery/export/board/rates.py. Random nets join the given int16 models, so
that every kernel is seen. Fit it again when a kernel changes. See emulated.py for what it needs.
"""

import argparse
import contextlib
import random
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import linprog, nnls

from benchmarks import emulated
from prunery.export.board.board_export import board_export
from prunery.export.board.program import BoardProgram
from prunery.export.board.rates import CORES
from prunery.export.board.steps import Function, Kind
from prunery.export.board.work import Work
from prunery_runtime.graph.model_file import ModelFile, read_model
from tests.export.boards import random_board_model, without_resizing

_RANDOM_NETS = 20
# For other versions of the compilers.
_SPARE_CODE = 1.1


def counted_steps(core: str, program: BoardProgram) -> list[tuple[Work, float]]:
    channels, height, width = program.model.graph.input_shape
    pixels = np.random.default_rng(0).bytes(channels * height * width)
    kind = 0 if channels == 3 else 3
    by_call = emulated.instructions_by_call(core, emulated.Frame(pixels, width, height, kind))
    counted = dict.fromkeys(program.steps, 0.0)
    for call, instructions in zip(program.schedule.calls, by_call, strict=True):
        counted[call.step] += instructions
    return [(work, counted[step]) for step, work in program.work()]


def fitted_rates(steps: list[tuple[Work, float]]) -> dict[str, float]:
    """Long steps count for more, but not by their length, so that short kinds are fitted too."""
    parts = sorted({part for work, _ in steps for part in work})
    counts = np.array([[work.get(part, 0) for part in parts] for work, _ in steps])
    counted = np.array([instructions for _, instructions in steps])
    rates, _ = nnls(counts / counted[:, None] ** 0.6, counted**0.4, maxiter=10_000)
    return {part: float(f"{rate:.3g}") for part, rate in zip(parts, rates, strict=True)}


class AnyKernels(BoardProgram):
    """To be compiled with a random choice of kernels, and never run."""

    kinds: set[Kind] = set()  # noqa: RUF012
    functions: set[Function] = set()  # noqa: RUF012

    def __init__(self, model: ModelFile, seed: int) -> None:
        super().__init__(model)
        draw = random.Random(seed)
        kinds = {kind for kind in Kind if draw.random() < 0.5} | {Kind.INPUT, Kind.MASKED_LINEAR}
        narrowing = {Kind.NARROW, Kind.WIDEN}
        self.kinds = kinds | narrowing if Kind.NARROW in kinds else kinds - narrowing
        self.functions = {function for function in Function if draw.random() < 0.5}
        for step in self.steps:
            step.fine_bits *= bool(kinds & {Kind.POINTWISE, Kind.CONV, Kind.DEPTHWISE})


def write(program: BoardProgram) -> None:
    for name, content in board_export(program).items():
        Path(name).write_bytes(content)


def fit_code(models: list[ModelFile]) -> dict[str, int]:
    """The least bytes for each part with which no program's are under."""
    programs, sizes = [AnyKernels(each, seed) for seed, each in enumerate(2 * models)], []
    for program in programs:
        write(program)
        sizes.append(max(map(emulated.flash_bytes, CORES[1:])) - program.table_bytes)
    parts = sorted({part for program in programs for part in program.code_parts})
    has = np.array([[part in program.code_parts for part in parts] for program in programs], float)
    # Of parts that every program has, the first takes all.
    costs = has.sum(0) - 0.01 * (np.array(parts) == "input")
    found = linprog(costs, -has, -np.array(sizes)).x
    return {part: round(_SPARE_CODE * each) for part, each in zip(parts, found, strict=True)}


def fit_instructions(models: list[ModelFile]) -> dict[str, tuple[float, ...]]:
    steps: dict[str, list[tuple[Work, float]]] = {core: [] for core in CORES}
    for program in (BoardProgram(without_resizing(each)) for each in models):
        write(program)
        for core in CORES:
            steps[core] += counted_steps(core, program)
    rates = [fitted_rates(each) for each in steps.values()]
    return {part: tuple(each[part] for each in rates) for part in rates[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=lambda text: Path(text).resolve())
    given = [read_model(path, keep_sparse=True) for path in parser.parse_args().models]
    random_nets = [random_board_model(seed)[0] for seed in range(_RANDOM_NETS)]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print(f"CODE_BYTES = {fit_code(random_nets)}", flush=True)
        print(f"_INSTRUCTIONS = {fit_instructions(given + random_nets)}")
