"""model.wasm, with the module and the page that go with it."""

import itertools
import json
import subprocess
import sys
import tempfile
import zlib
from dataclasses import asdict
from pathlib import Path

from prunery.export.portable.c_code import render, steps_as_c
from prunery.export.portable.program import Portable
from prunery.export.portable.web_page import site_files
from prunery.extras import import_extra
from prunery_runtime.engine.planning.memory import whole_lines
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.model_file import ModelFile

_FLAGS = "-target wasm32-freestanding -O2 -msimd128 -mbulk-memory -g0 -s -Wl,--no-entry".split()
# A shorter piece would not repay the table of a code of its own.
_LEAST_BLOCK = 200
_BAND_BYTES = 256 << 10


def wasm_export(model: ModelFile) -> dict[str, bytes]:
    """The files of a folder for a static host."""
    return {"model.wasm": wasm_module(model)} | site_files()


def wasm_module(model: ModelFile) -> bytes:
    """The tables and the facts travel in its sections, so the other files are fixed."""
    import_extra("ziglang", "--format wasm")
    portable = Portable(model, _BAND_BYTES)
    if portable.is_integer:
        packed = portable.packed
        pieces = [piece for step in packed for piece in step.pieces]
        sources = itertools.accumulate((sum(map(len, step.pieces)) for step in packed), initial=0)
        *places, size = itertools.accumulate((whole_lines(step.size) for step in packed), initial=0)
        unpacking = list(zip(sources, places, strict=False))
        steps = [
            (f"tables = stored + {at};", s.calls) for at, s in zip(places, packed, strict=True)
        ]
    else:
        pieces, unpacking, size = [portable.plain.tables.tobytes()], [], 0
        steps = [("", parts[0]) for parts in portable.plain.steps]
    sizes = {"stored_bytes": sum(map(len, pieces)), "tables_bytes": size}
    code = steps_as_c(portable, 16, steps)
    source = render("wasm.c", portable, code=code, unpacking=unpacking, hosted=False, **sizes)
    facts = {
        "inputShape": model.graph.input_shape,
        "outputShape": model.graph.output_shape,
        "classes": model.class_names,
        "ending": model.ending,
        "confidence": asdict(model.confidence_or_default),
        "preprocess": model.preprocess and model.preprocess.as_dict(),
    }
    sections = custom_section("facts", json.dumps(facts).encode())
    sections += custom_section("tables", _deflated(pieces))
    return _compiled(source) + sections


def _compiled(source: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.c").write_text(source)
        command = [sys.executable, "-m", "ziglang", "cc", *_FLAGS, "model.c", "-o", "model.wasm"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise PruneryError(f"ziglang could not compile the model: {done.stderr[-600:]}")
        return Path(folder, "model.wasm").read_bytes()


def _deflated(pieces: list[bytes]) -> bytes:
    """Gaps, codes and fields each get a Huffman code of their own."""
    packer = zlib.compressobj(9, memLevel=9, strategy=zlib.Z_FILTERED)
    blocks = []
    for piece in pieces:
        blocks.append(packer.compress(piece))
        if len(piece) > _LEAST_BLOCK:
            blocks.append(packer.flush(zlib.Z_BLOCK))
    return b"".join(blocks) + packer.flush()


def custom_section(name: str, content: bytes) -> bytes:
    """Its size may take all five of its bytes."""
    body = bytes([len(name)]) + name.encode() + content
    size = [len(body) >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7)]
    return bytes([0, *size]) + body
