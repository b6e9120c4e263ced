"""model.h and model.c."""

import textwrap
from dataclasses import dataclass

import numpy as np

from prunery.export.c_text import as_words, check_prefix, in_quotes
from prunery.export.facts import fitting_words, output_words
from prunery.export.frames.frames import (
    frame_code,
    frame_declarations,
    frame_room_bytes,
    takes_frames,
)
from prunery.export.portable.c_builder import CBuilder, literal
from prunery.export.portable.c_code import C_TARGETS, render, steps_as_c
from prunery.export.portable.program import Portable
from prunery_runtime.engine.kernels.builder import F32, Builder, Value
from prunery_runtime.engine.kernels.vector_math import exp
from prunery_runtime.engine.planning.memory import whole_lines
from prunery_runtime.graph.model_file import ModelFile

# Fitted to gcc 12's -O2 for a Cortex-M4, on seven models from one layer to a ViT: within 20%.
_CODE_BYTES_A_KERNEL_LINE, _CODE_BYTES_A_CALL, _CODE_BYTES_BESIDE = 4, 19, 950
_CODE_BYTES_FOR_FRAMES = 2000


@dataclass(frozen=True)
class CExport:
    """`table_bytes` is exact and `code_bytes` an estimate, both for a processor without vectors.
    There, the arena also holds one step's tables, of up to `unpacked_bytes`."""

    files: dict[str, bytes]
    arena_bytes: int
    table_bytes: int
    code_bytes: int
    unpacked_bytes: int


class _Exponential:
    """For `predict`, which then needs no maths library."""

    row = None

    def build(self, f: Builder, arena: Value) -> None:
        f.store(exp(f.load(arena, F32)), arena)


def c_export(model: ModelFile, name: str = "model") -> CExport:
    check_prefix(name)
    portable = Portable(model)
    stored, packed = portable.plain.tables.tobytes(), b""
    steps = [("", parts[0]) for parts in portable.plain.steps]
    variants = {size: steps_as_c(portable, size, steps) for size in C_TARGETS}
    if portable.is_integer:
        steps = []
        for step in portable.packed:
            packed += bytes(-len(packed) % 4 if step.plain else 0)
            source, room = f"stored + {len(packed)}", f"arena + {step.room}"
            unpacking = f"unpack({source}, {room}), tables = {room};"
            steps.append((f"tables = {source};" if step.plain else unpacking, step.calls))
            packed += step.plain or b"".join(step.pieces)
        variants[0] = steps_as_c(portable, 0, steps)
    graph, classes, preprocess = model.graph, model.class_names, model.preprocess
    confidence = model.confidence_or_default
    frame_room, frame_row, arena_bytes = _places_for_frames(model, portable)
    values = {
        "name": name,
        "NAME": name.upper(),
        "shape": graph.input_shape,
        "outputs": int(np.prod(graph.output_shape)),
        "classes": [in_quotes(each) for each in classes],
        "ending": model.ending,
        "fitting_words": textwrap.fill(fitting_words(model), 94, subsequent_indent="   "),
        "output_words": output_words(model),
        "resize": (preprocess and preprocess.resize) or (),
        "predicts": preprocess and graph.output_shape[1:] == (1, 1),
        "preprocess": preprocess
        and {
            key: ", ".join(literal(v, F32) for v in np.resize(numbers, graph.input_shape[0]))
            for key, numbers in (("mean", preprocess.mean), ("std", preprocess.std))
        },
        "exponential": CBuilder(C_TARGETS[0]).function("exponential", _Exponential()),
        "confidence": confidence,
        "temperature": literal(confidence.temperature, F32),
        "threshold": literal(confidence.threshold, F32),
        "least_logit": literal(np.log(np.finfo(float).tiny), F32),
        "frame_declarations": frame_declarations(model, name),
        "frame_code": takes_frames(model) and frame_code(model, name),
        "frame_room": frame_room,
        "frame_row": frame_row,
        "arena_bytes": arena_bytes,
        "tables": as_words(stored),
        "table_bytes": len(packed or stored),
        "packed": packed and as_words(packed),
        "variants": variants,
        "hosted": True,
    }
    files = {each: render(each, portable, **values).encode() for each in ("model.h", "model.c")}
    names_bytes = sum(len(each.encode(errors="replace")) + 5 for each in classes)
    table_bytes = len(packed or stored) + names_bytes
    code_bytes = _code_bytes(variants[0]) + _CODE_BYTES_FOR_FRAMES * takes_frames(model)
    unpacked = [step.size for step in portable.packed if not step.plain] if packed else []
    return CExport(files, arena_bytes, table_bytes, code_bytes, max(unpacked, default=0))


def _places_for_frames(model: ModelFile, portable: Portable) -> tuple[int, int, int]:
    """Where `fitted_row` has its room and its row, and the size of an arena that holds them.
    Until the network runs, only its input is in use."""
    if not takes_frames(model):
        return 0, 0, portable.memory.size
    channels, _, width = model.graph.input_shape
    room_bytes = frame_room_bytes(model)
    needed = room_bytes + channels * width
    room = 0 if needed <= portable.input.start else portable.input.stop
    return room, room + room_bytes, max(portable.memory.size, whole_lines(room + needed))


def _code_bytes(code: str) -> int:
    kernel_lines, calls = (part.count("\n") for part in code.split("run_steps"))
    estimate = _CODE_BYTES_A_KERNEL_LINE * kernel_lines + _CODE_BYTES_A_CALL * calls
    return _CODE_BYTES_BESIDE + estimate
