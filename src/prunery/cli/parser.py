"""Every command's arguments. Imports nothing heavy, so that --help answers at once."""

import argparse
from pathlib import Path

from prunery import __version__
from prunery.cli.flags import Parser, add_fit_settings, add_onnx_settings, add_settings
from prunery.runs.boards import BOARDS
from prunery_runtime.paths import user_path

COMMANDS = {
    "fit": "make the best model for your photos and your budget, in minutes",
    "demo": "run `fit` on built-in images, for eight minutes",
    "prune": "make a model smaller and faster, and report what that cost",
    "train": "train a model, with mixup, cutout or soft filter pruning if asked",
    "eval": "score a model on labelled images, and list its mistakes",
    "predict": "classify photos, or folders of them",
    "bench": "time a model against the dense one in other runtimes",
    "quantize": "make a model file int16, with no training",
    "export": "write a model as C, WebAssembly, ONNX or a torch.export program",
    "flops": "count the ResNets' work, as the soft filter paper does and as delivered",
    "sweep": "run a grid of settings",
    "report": "write the report of a run, or set several side by side",
}
_EXAMPLES = {
    "fit": "photos --max-size 300KB",
    "demo": "",
    "prune": "--arch timm:resnet18 --pretrained --dataset photos --for speed",
    "train": "--arch resnet20 --dataset cifar10 --augment --prune soft_filter",
    "eval": "runs/demo --dataset fashion-sample",
    "predict": "runs/demo photos --top 3 --csv answers.csv",
    "bench": "runs/demo --batch-size 16",
    "quantize": "runs/demo --dataset fashion-sample --out small.prunery",
    "export": "runs/demo --format c --out firmware",
    "flops": "--arch resnet20 resnet56",
    "sweep": "configs/smoke.yaml --set epochs=1",
    "report": "runs/fast runs/small",
}


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:  # type: ignore[override]
        build_parser(everything=True)[1][self.const].print_help()
        parser.exit()


def build_parser(papers: bool = True, everything: bool = False) -> tuple[Parser, dict[str, Parser]]:
    """With the `papers`' flags or without them. The help shows `everything`, or the usual flags."""
    about = "Make the smallest, fastest image classifier that does the job."
    parser = Parser("prunery", description=about, epilog="example:\n  prunery fit photos")
    parser.add_argument("--version", action="version", version=f"prunery {__version__}")
    group = parser.add_subparsers(dest="command", metavar="COMMAND", parser_class=Parser)
    sub = {}
    for name, about in COMMANDS.items():
        example = f"example:\n  prunery {name} {_EXAMPLES[name]}".strip()
        sub[name] = group.add_parser(name, help=about, description=about, epilog=example)
        add, has_more = sub[name].add_argument, name in ("prune", "train")
        more = "show every setting, with its default" if has_more else argparse.SUPPRESS
        add("--help-all", action=_HelpAll, nargs=0, const=name, help=more)
        add("--json", action="store_true", help="print one JSON value, alone, on stdout")
        if has_more:
            sub[name].usage = "%(prog)s [options]"
            add_settings(sub[name], name, papers, everything)
    add_fit_settings(sub["fit"])
    for name in ("eval", "predict", "bench", "quantize", "export"):
        sub[name].add_argument(
            "model", type=user_path, metavar="MODEL", help="a model file, a run folder or FILE.onnx"
        )
        add_onnx_settings(sub[name])
    for name, what in (("eval", "the wrong images"), ("predict", "the answers")):
        add = sub[name].add_argument
        add("--csv", metavar="FILE", help=f"write {what} to a new CSV file; - is stdout")
        add("--jsonl", metavar="FILE", help="the same, as JSON lines")
        add("--threads", type=_positive, help="default: the cores available, up to 8")

    add = sub["demo"].add_argument
    add(
        "--out", type=user_path, default=Path("runs/demo"), metavar="DIR", help="default: runs/demo"
    )
    add = sub["eval"].add_argument
    add("--dataset", required=True, help="as for `prune`")
    add("--split", choices=("test", "val", "train", "all"), default="test", help="default: test")
    add = sub["predict"].add_argument
    add("images", nargs="+", metavar="PHOTOS", help="files, or folders to search at any depth")
    add("--top", type=_positive, metavar="K", help="give the K likeliest classes (default: 1)")
    add = sub["bench"].add_argument
    add(
        "--dense",
        type=user_path,
        metavar="MODEL",
        help="the model to beat (default: the run's dense one)",
    )
    add("--threads", type=_positive, default=1, help="default: 1")
    add("--batch-size", type=_positive, default=1, help="default: 1")
    add("--seconds", type=_positive, default=3, help="how long to time for (default: 3)")
    about = "also time the dense model quantised to int8 (default: yes)"
    add("--int8", action=argparse.BooleanOptionalAction, default=True, help=about)
    add("--dataset", help="also measure accuracy on its test images")
    add = sub["quantize"].add_argument
    add("--dataset", required=True, help="images to calibrate and check on, as for `prune`")
    add("--out", type=user_path, required=True, metavar="FILE")
    add = sub["export"].add_argument
    add(
        "--format",
        choices=("c", "arduino", "wasm", "onnx", "torch"),
        help="default: torch for a .pt2 file, else onnx",
    )
    add("--name", help="with --format c or arduino: the prefix of its names (default: model)")
    about = "write C for a microcontroller, and say whether it fits (default: as its run did)"
    add("--board", choices=(*BOARDS, "other", "none"), help=about)
    add("--quantize", choices=("int8", "none"), default="none", help="static int8, for ONNX")
    add("--dataset", help="with --quantize: images to calibrate and score on")
    about = "a file; for c and arduino, a folder; for wasm, a folder or one .html file"
    add("--out", type=user_path, required=True, help=about)
    sub["flops"].add_argument(
        "--arch", nargs="+", help="built-in ResNets (default: all eleven depths)"
    )
    add = sub["sweep"].add_argument
    add("grid", type=user_path, metavar="GRID.yaml")
    add("--out", type=user_path, metavar="DIR", help="default: runs/ and the grid's name")
    add("--dry-run", action="store_true", help="list the runs, and run nothing")
    add(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="override a setting, an axis or seeds; so does --NAME VALUE",
    )
    add(
        "--ray",
        nargs="?",
        const="auto",
        metavar="ADDRESS",
        help="run on a Ray cluster (`local` starts one)",
    )
    add("--runs-per-gpu", type=_positive, default=1, metavar="N", help="on Ray (default: 1)")
    add("--cpus-per-run", type=_positive, default=1, metavar="N", help="on Ray (default: 1)")
    add = sub["report"].add_argument
    add("folders", nargs="+", type=user_path, metavar="DIR", help="run folders, or folders of them")
    add(
        "--out",
        type=user_path,
        metavar="DIR",
        help="default: the first folder, or beside several runs",
    )
    add("--study", action="store_true", help="add the papers' tables, as for a sweep")
    return parser, sub


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
