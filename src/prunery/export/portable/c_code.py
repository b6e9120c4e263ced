"""What both exports print: a program's kernels, and the function that calls them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prunery.export.c_text import templates_of
from prunery.export.portable.c_builder import CBuilder, literal
from prunery.export.portable.program import Portable
from prunery_runtime.engine.kernels.builder import POINTER, Kernel, argument_kinds
from prunery_runtime.engine.planning.calls import Part
from prunery_runtime.engine.planning.tiles import tiled
from prunery_runtime.engine.target import Target

# By the bytes in a vector. With none, a tile is a few words of 32 bits.
C_TARGETS = {
    64: Target("c", "", "", "", 64, 12, (6, 3)),
    32: Target("c", "", "", "", 32, 12, (6, 2)),
    16: Target("c", "", "", "", 16, 12, (6, 2)),
    0: Target("c", "", "", "", 4, 4, (6, 1)),
}
_TEMPLATES = templates_of("prunery.export.portable")


def render(template: str, portable: Portable, **values: Any) -> str:
    ends = {"input": portable.input, "output": portable.output}
    facts = {"arena_bytes": portable.memory.size, "fuses": not portable.is_integer}
    return _TEMPLATES.get_template(template).render(ends | facts | values)


def steps_as_c(portable: Portable, vector_bytes: int, steps: Sequence[tuple[str, Part]]) -> str:
    """`run_steps(arena, stored)`. Each step has a statement that sets `tables`, and its calls."""
    target = replace(C_TARGETS[vector_bytes], fuses=not portable.is_integer)
    names: dict[Kernel, str] = {}
    lines = ["bytes tables = stored;"]
    for (finding_tables, part), clears in zip(steps, portable.clears, strict=True):
        lines += [f"CLEAR(arena + {start}, {size});" for start, size in clears]
        lines += [finding_tables] * bool(finding_tables)
        for call in (each for whole in part for each in tiled(whole, target)):
            arguments = [
                "tables + " * (kind == POINTER) + literal(call.arguments[name], kind)
                for name, kind in argument_kinds(call.kernel).items()
            ]
            name = names.setdefault(call.kernel, f"kernel{len(names)}")
            lines.append(f"{name}(arena, {', '.join(arguments)});")
    kernels = [CBuilder(target).function(name, kernel) for kernel, name in names.items()]
    body = "".join(f"    {line}\n" for line in lines)
    opening = "static void run_steps(unsigned char *arena, bytes stored)"
    return "\n\n".join([*kernels, f"{opening} {{\n{body}}}"])
