"""bench and quantize."""

from argparse import Namespace
from contextlib import ExitStack

from prunery.cli.model_argument import model_file
from prunery.cli.output import print_json, print_line, print_table
from prunery.runs.report.summary import (
    accuracy_row,
    bench_lines,
    bench_rows,
    file_row,
    ms_text,
    quantization_reasons,
)
from prunery.runs.result import metric, published
from prunery_runtime.paths import is_onnx


def bench_command(arguments: Namespace) -> None:
    from prunery.commands.bench import bench

    options = {n: getattr(arguments, n) for n in ("threads", "batch_size", "seconds", "int8")}
    with ExitStack() as files:
        model = files.enter_context(model_file(arguments, arguments.model))
        dense = arguments.dense and files.enter_context(model_file(arguments, arguments.dense))
        result = bench(model, dense, arguments.dataset, **options)
    alone = result["dense"] == str(model)
    if is_onnx(named := arguments.dense or arguments.model):
        result["dense"] = str(named)
    if arguments.json:
        print_json(published(result))
        return
    total = sum(step["ms"] for step in result["layers"])
    print_table(
        ("Layer", "Kernel", "Number", "Channels", "MACs done", "Time, one thread", "Share"),
        [
            (
                s["layer"],
                s["kernel"],
                s["number"],
                s["channels"],
                f"{s['macs']:,}",
                ms_text(s["ms"]),
                f"{s['ms'] / total:.1%}",
            )
            for s in result["layers"]
        ],
        text_columns=3,
    )
    print_line()
    scored = metric(result["unlabelled"])
    print_table(("Runtime", f"Test {scored}", "File", "Time for an image"), bench_rows(result))
    print_line(
        f"Batch {arguments.batch_size}, {arguments.threads} thread(s), {result['processor']}."
    )
    for line in bench_lines(result):
        print_line(line)
    if not arguments.dataset:
        recorded = f"The {scored} is as the run recorded it. " if result["accuracy"] else ""
        print_line(f"{recorded}--dataset measures {scored}.")
    if alone:
        print_line(
            "Dense here is this file's own layers, zeros included. --dense names the original."
        )


def quantize_command(arguments: Namespace) -> None:
    from prunery.commands.quantize import quantize_file

    with model_file(arguments, arguments.model) as model:
        result = quantize_file(model, arguments.dataset, arguments.out)
    if arguments.json:
        print_json(published(result))
        return
    facts, sizes = result["quantization"], (result["float_file_bytes"], result["file_bytes"])
    scores = facts["float_test_accuracy"], result["test_accuracy"]
    rows = accuracy_row(*scores, metric(result["unlabelled"])), file_row(*sizes)
    print_table(("", "float32", "int16", "Change"), rows)
    for reason in quantization_reasons(facts, result["unlabelled"]):
        print_line(reason)
    print_line(f"Model: {result['path']}")
