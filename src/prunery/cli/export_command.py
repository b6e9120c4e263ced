"""export: to one file, or to a folder of C or WebAssembly."""

import shlex
from argparse import Namespace
from typing import Any

from prunery.cli.c_command import c_folder
from prunery.cli.model_argument import model_file
from prunery.cli.output import print_json, print_line
from prunery.export.destination import write_files, write_output
from prunery.export.portable.wasm_export import wasm_export, wasm_module
from prunery.export.portable.web_page import whole_page
from prunery.runs.report.summary import size_text
from prunery.runs.result import published, score_words
from prunery_runtime.errors import PruneryError, name_some
from prunery_runtime.graph.model_file import ModelFile, read_model
from prunery_runtime.paths import is_onnx

_ZEROS_WORTH_A_WORD = 0.1
_IN_C = ("c", "arduino")


def export_command(arguments: Namespace) -> None:
    for name in ("name", "board"):
        if getattr(arguments, name) is not None and arguments.format not in _IN_C:
            raise PruneryError(f"--{name} is for --format c and arduino.")
    if arguments.format == "wasm" and arguments.out.suffix.lower() in (".html", ".htm"):
        _export_page(arguments)
    elif arguments.format in (*_IN_C, "wasm"):
        _export_folder(arguments)
    else:
        _export_file(arguments)


def _export_file(arguments: Namespace) -> None:
    from prunery.commands.export import export_model

    with model_file(arguments, arguments.model) as model:
        result = export_model(
            model, arguments.format, arguments.out, arguments.quantize, arguments.dataset
        )
    if result["zeros"] > _ZEROS_WORTH_A_WORD:
        result["note"] = (
            f"{result['zeros']:.0%} of its weights are zeros, and ordinary runtimes do not skip "
            "zeros. For speed, serve the model file with prunery.Engine, export it with "
            "--format c or wasm, or use --recipe filters."
        )
    if arguments.json:
        print_json(published(result))
        return
    check = f"its logits match to {result['logit_error']:.0e}"
    if "test_accuracy" in result:
        check = (
            f"as int8 it {score_words(result['test_accuracy'], result['unlabelled'])} on "
            f"{result['test_images']:,} test images, against "
            f"{result['float_test_accuracy']:.2f}% in float32"
        )
    print_line(f"Wrote {result['path']} ({size_text(result['file_bytes'])}); {check}.")
    if layers := result.get("in_float32"):
        print_line(f"To keep its answers, these layers stay in float32: {name_some(layers)}.")
    if "note" in result:
        print_line(result["note"])


def _portable_model(arguments: Namespace) -> ModelFile:
    # An ONNX file's images may show how its pixels are scaled.
    if arguments.quantize != "none" or (arguments.dataset and not is_onnx(arguments.model)):
        raise PruneryError(
            f"--quantize and --dataset are for --format onnx. --format {arguments.format} keeps "
            "the model file's numbers, which `prunery quantize` makes int16."
        )
    with model_file(arguments, arguments.model) as path:
        return read_model(path, keep_sparse=True)


def _export_page(arguments: Namespace) -> None:
    model, out = _portable_model(arguments), arguments.out
    if model.preprocess is None:
        raise PruneryError(
            "The model file records no normalisation, so a page could not give it photos. "
            "For a module that takes floats, give --out a folder."
        )
    size = write_output(out, whole_page(wasm_module(model)), ".html")
    if arguments.json:
        print_json({"path": str(out), "file_bytes": size})
    else:
        print_line(f"Wrote {out} ({size_text(size)}), which holds the model. Open it in a browser.")


def _export_folder(arguments: Namespace) -> None:
    out = arguments.out
    if out.is_file() or (not out.exists() and out.suffix.lower() in (".c", ".h", ".wasm")):
        raise PruneryError(f"--format {arguments.format} writes a folder, and {out} names a file.")
    model = _portable_model(arguments)
    result: dict[str, Any] = {"path": str(out)}
    if arguments.format in _IN_C:
        files, figures, notes = c_folder(arguments, model)
        result |= figures
    else:
        files = wasm_export(model)
        serve = f"python3 -m http.server --bind 127.0.0.1 --directory {shlex.quote(str(out))}"
        notes = [
            f"To try it, run this and open http://localhost:8000: {serve}",
            "For one file that opens by double click, give --out a name that ends in .html.",
        ]
    if model.preprocess is None:
        notes.append("The model file records no normalisation, so only `run` works, not `predict`.")
    sizes = write_files(out, files)
    if arguments.json:
        print_json(result | {"files": sizes, "file_bytes": sum(sizes.values())})
        return
    listed = ", ".join(f"{name} ({size_text(size)})" for name, size in sizes.items())
    for line in (f"Wrote {listed} in {out}.", *notes):
        print_line(line)
