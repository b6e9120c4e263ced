"""model.h and model.c for a microcontroller."""

import math
import textwrap

from prunery.export.board.program import BoardProgram
from prunery.export.board.steps import Function, Kind
from prunery.export.c_text import as_words, check_prefix, in_quotes, listed, templates_of
from prunery.export.facts import fitting_words
from prunery.export.frames.frames import frame_code, frame_declarations, frame_room_bytes

# The odds of the likeliest class, and the unit of a halving.
_EVEN_ODDS, _HALVING = 1 << 15, 1 << 12
_TEMPLATES = templates_of("prunery.export.board")


def board_export(program: BoardProgram, name: str = "model") -> dict[str, bytes]:
    check_prefix(name)
    model, logits = program.model, program.steps[-1].out
    confidence = model.confidence_or_default
    unit = 2.0 ** (int(logits.exponents[0]) - 15) / confidence.temperature
    values = {
        "name": name,
        "NAME": name.upper(),
        "shape": model.graph.input_shape,
        "classes": [in_quotes(each) for each in model.class_names],
        "fitting_words": textwrap.fill(fitting_words(model), 94, subsequent_indent="   "),
        "frame_declarations": frame_declarations(model, name),
        "frame_code": frame_code(model, name),
        "frame_room_bytes": frame_room_bytes(model),
        "arena_bytes": program.arena_bytes,
        "kinds": [each.name for each in Kind],
        "functions": [each.name for each in Function],
        "uses": lambda names: any(Kind[each] in program.kinds for each in names.split()),
        "does": lambda names: any(Function[each] in program.functions for each in names.split()),
        "has_fine_weights": any(step.fine_bits for step in program.steps),
        "tables": program.tables,
        "weights": as_words(program.tables.weights),
        "calls": listed(program.tables.calls),
        "outputs": logits.shape[0],
        "logits_at": program.arena.places[logits],
        "halving": _factor_and_shift(unit * math.log2(math.e) * _HALVING),
        "most_sure_sum": int(_EVEN_ODDS / max(confidence.threshold, 1 / _EVEN_ODDS / 2)),
    }
    files = ("model.h", "model.c")
    return {each: _TEMPLATES.get_template(each).render(values).encode() for each in files}


def _factor_and_shift(ratio: float) -> tuple[int, int]:
    """Its product with any 16 bits fits in 32."""
    shift = min(max(16 - math.frexp(ratio)[1], 0), 31)
    return min(round(ratio * 2**shift), 65535), shift
