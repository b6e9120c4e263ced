"""eval, predict, bench, quantize and export."""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict

from prunery.cli.model_argument import model_file
from prunery.cli.output import print_json, print_line, print_table
from prunery.runs.report.bench import bench_lines, bench_rows
from prunery.runs.report.quantization import quantization_reasons
from prunery.runs.report.summary import accuracy_row, file_row, ms_text, size_text
from prunery.runs.result import measure, published, score_words
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError, name_some
from prunery_runtime.paths import is_onnx

_ZEROS_WORTH_A_WORD = 0.1


def eval_command(arguments: Namespace) -> None:
    from prunery.commands.evaluate import evaluate

    with model_file(arguments, arguments.model) as model:
        scores = evaluate(model, arguments.dataset, arguments.split, arguments.threads)
    if arguments.json:
        print_json(scores)
        return
    rows = [
        (
            row["name"],
            row["images"],
            f"{row['correct'] / row['images']:.1%}" if row["images"] else "absent",
        )
        for row in scores["by_class"]
    ]
    print_table(("Class", "Images", "Accuracy"), rows)
    print_line(
        f"Accuracy: {scores['accuracy']:.2f}% on {scores['images']:,} images "
        f"(--split {scores['split']})"
    )
    if scores["drawn"]:
        how = "held out of training" if scores["held_out"] else "drawn from the dataset"
        print_line(f"These were {how}. --split all scores every image.")


def predict_command(arguments: Namespace) -> None:
    with model_file(arguments, arguments.model) as model:
        predictions = Engine(model, arguments.threads).predict(arguments.images)
    pairs = list(zip(arguments.images, predictions, strict=True))
    if arguments.json:
        print_json([{"image": image, **asdict(each)} for image, each in pairs])
    else:
        rows = [(image, each.label, f"{each.probability:.1%}") for image, each in pairs]
        print_table(("Image", "Class", "Probability"), rows, text_columns=2)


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
    scored = measure(result["unlabelled"])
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
    rows = accuracy_row(*scores, measure(result["unlabelled"])), file_row(*sizes)
    print_table(("", "float32", "int16", "Change"), rows)
    for reason in quantization_reasons(facts, result["unlabelled"]):
        print_line(reason)
    print_line(f"Model: {result['path']}")


def export_command(arguments: Namespace) -> None:
    if arguments.name is not None and arguments.format != "c":
        raise PruneryError("--name is for --format c.")
    if arguments.format in ("c", "wasm"):
        from prunery.cli.export_folder import export_folder

        export_folder(arguments)
        return
    from prunery.commands.export import export_model

    with model_file(arguments, arguments.model) as model:
        result = export_model(
            model,
            arguments.format,
            arguments.out,
            arguments.quantize,
            arguments.dataset,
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
    if wide := result.get("wide"):
        print_line(f"To keep its answers, these layers stay in float32: {name_some(wide)}.")
    if "note" in result:
        print_line(result["note"])
