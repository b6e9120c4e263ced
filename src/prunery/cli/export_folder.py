"""export, as C or as WebAssembly."""

import shlex
from argparse import Namespace
from typing import Any

from prunery.cli.model_argument import model_file
from prunery.cli.output import print_json, print_line
from prunery.export.facts import fitting_words
from prunery.export.portable.c_export import c_export
from prunery.export.portable.folder import write_files
from prunery.export.portable.wasm_export import wasm_export
from prunery.runs.report.summary import size_text
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.model_file import read_model
from prunery_runtime.paths import is_onnx


def export_folder(arguments: Namespace) -> None:
    # An ONNX file's images may show how its pixels are scaled.
    if arguments.quantize != "none" or (arguments.dataset and not is_onnx(arguments.model)):
        raise PruneryError(
            f"--quantize and --dataset are for --format onnx. --format {arguments.format} keeps "
            "the model file's numbers, which `prunery quantize` makes int16."
        )
    out = arguments.out
    if out.is_file() or (not out.exists() and out.suffix.lower() in (".c", ".h", ".wasm")):
        raise PruneryError(f"--format {arguments.format} writes a folder, and {out} names a file.")
    with model_file(arguments, arguments.model) as path:
        model = read_model(path, keep_sparse=True)
    result: dict[str, Any] = {"path": str(out)}
    if arguments.format == "c":
        export = c_export(model, "model" if arguments.name is None else arguments.name)
        files, flash = export.files, export.table_bytes + export.code_bytes
        result |= {"flash_bytes": flash, "table_bytes": export.table_bytes}
        result |= {"ram_bytes": export.arena_bytes}
        notes = [
            f"Flash: about {size_text(flash)} on a Cortex-M, of which tables are "
            f"{size_text(export.table_bytes)} and the rest is code.",
            f"RAM: {size_text(export.arena_bytes)} for the arena, and under 1 KB of stack.",
        ]
    else:
        files = wasm_export(model)
        serve = f"python3 -m http.server --bind 127.0.0.1 --directory {shlex.quote(str(out))}"
        notes = [f"To try it, run this and open http://localhost:8000: {serve}"]
    if model.preprocess is None:
        notes.append("The model file records no normalisation, so only `run` works, not `predict`.")
    elif arguments.format == "c":
        notes.append(fitting_words(model))
    sizes = write_files(out, files)
    if arguments.json:
        print_json(result | {"files": sizes, "file_bytes": sum(sizes.values())})
        return
    listed = ", ".join(f"{name} ({size_text(size)})" for name, size in sizes.items())
    for line in (f"Wrote {listed} in {out}.", *notes):
        print_line(line)
