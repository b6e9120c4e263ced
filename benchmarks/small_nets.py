"""The engine against the fastest other runtime, on depthwise nets: one thread, one image.

pip install openvino nncf ai-edge-litert ai-edge-quantizer ncnn
python benchmarks/small_nets.py PHOTOS OUT RUN... [--part start]

Each RUN is a folder of `prunery train --arch timm:NAME --dataset PHOTOS`, and PHOTOS has train/
and test/. The others' models and scores are made once and kept in OUT; prunery's are made anew.
OUT/RUN/web holds the ONNX files that are accurate enough, for web.py.
"""

import argparse
import hashlib
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import yaml
from runtimes import RUNTIMES, Bind, Call
from safetensors.torch import load_file, save_file

import prunery
from prunery.compress.timing import processor_name, rounds_ms
from prunery_runtime.graph.model_file import read_model
from prunery_runtime.images.decode import SUFFIXES

SPARSITIES = (0.7, 0.9)
CALIBRATION_PHOTOS = 128
POINTS_ALLOWED = 1
FLOAT32_LOGIT_ERROR = 1e-3
Timer = Callable[[dict[str, Callable[[], object]]], dict[str, list[float]]]

# Each takes a model and a photo, and prints the class's number.
ENGINE_START = """import sys
from prunery_runtime import Engine
print(Engine(sys.argv[1], 1).predict(sys.argv[2])[0].index)
"""
ONNX_START = """import sys, numpy as np, onnxruntime as ort
from PIL import Image, ImageOps
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
{setting}
session = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
photo = ImageOps.fit(Image.open(sys.argv[2]).convert("RGB"), {size}, Image.Resampling.BILINEAR)
image = ((np.asarray(photo) / 255 - {mean}) / {std}).astype("float32").transpose(2, 0, 1)
print(session.run(None, {{"images": image[None]}})[0].argmax())
"""


@dataclass(frozen=True)
class Row:
    """`logit_error` is the largest gap from torch, as a share of torch's largest logit."""

    runtime: str
    variant: str
    call: Call
    accuracy: float
    logit_error: float


class Net:
    """A trained net with its photos, and its folder in OUT."""

    def __init__(self, run: Path, photos: Path, out: Path) -> None:
        self.run, self.photos, self.folder = run, photos, out / run.resolve().name
        self.arch = yaml.safe_load((run / "config.yaml").read_text())["arch"].removeprefix("timm:")
        self.model = read_model(run / "model.prunery")
        self.claim_folder()
        train, self.test_photos = photos_in(photos / "train"), photos_in(photos / "test")
        spread = np.linspace(0, len(train) - 1, min(len(train), CALIBRATION_PHOTOS), dtype=int)
        chosen = [train[n] for n in np.random.default_rng(0).permutation(spread)]
        self.calibration = self.images("calibration", chosen)
        self.test = self.images("test", self.test_photos)
        self.labels = [self.model.classes.index(each.parent.name) for each in self.test_photos]

    def claim_folder(self) -> None:
        weights = hashlib.sha256((self.run / "weights.safetensors").read_bytes()).hexdigest()
        source, note = (
            f"{weights} {self.photos.resolve()} {processor_name()}",
            self.folder / "source",
        )
        if note.exists() and note.read_text() != source:
            raise SystemExit(f"{self.folder} is of other weights, photos or another processor.")
        self.folder.mkdir(parents=True, exist_ok=True)
        note.write_text(source)

    def kept(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        if not (path := self.folder / f"{name}.npy").exists():
            np.save(path, make())
        return np.load(path)

    def images(self, name: str, photos: list[Path]) -> np.ndarray:
        fitting, shape = self.model.preprocess, self.model.graph.input_shape
        pixels = self.kept(name, lambda: np.stack([fitting.fit(each, shape) for each in photos]))
        return fitting.normalise(pixels)

    def module(self, sparsity: float = 0) -> torch.nn.Module:
        module = timm.create_model(self.arch, num_classes=len(self.model.classes))
        module.load_state_dict(load_file(self.run / "weights.safetensors"))
        if sparsity:
            if not (path := self.folder / f"cut-{sparsity}.safetensors").exists():
                self.cut(module, sparsity)
                save_file(module.state_dict(), path)
            module.load_state_dict(load_file(path))
        return module.eval()

    def cut(self, module: torch.nn.Module, sparsity: float) -> None:
        """Each 1x1 layer by magnitude, but for squeeze-excite, the head and the classifier."""
        graph = self.model.graph
        for node in graph.nodes:
            pointwise = node.op == "conv" and node.tensors["weight"].shape[2:] == (1, 1)
            if pointwise and not graph.is_linear(node) and node.name != "conv_head":
                weight = module.get_submodule(node.name).weight.data.view(-1)
                weight[weight.abs().argsort()[: round(sparsity * len(weight))]] = 0
        # Under the old statistics most channels would be dead, and the engine would drop them.
        torch.optim.swa_utils.update_bn(torch.from_numpy(self.calibration).split(32), module)

    @torch.no_grad()
    def torch_logits(self, sparsity: float = 0) -> np.ndarray:
        def compute() -> np.ndarray:
            batches = torch.from_numpy(self.test).split(16)
            return torch.cat(list(map(self.module(sparsity), batches))).numpy()

        return self.kept(f"logits-{sparsity}", compute)

    def accuracy(self, logits: np.ndarray) -> float:
        return 100 * float(np.mean(logits.argmax(1) == self.labels))

    def score(self, bind: Bind, sparsity: float = 0) -> tuple[float, float]:
        """Accuracy and logit error, one image at a time as it is timed."""
        logits = np.stack([bind(image[None])().flatten() for image in self.test])
        wanted = self.torch_logits(sparsity)
        return self.accuracy(logits), float(np.abs(logits - wanted).max() / np.abs(wanted).max())

    def is_accurate(self, row: Row) -> bool:
        return row.accuracy >= self.accuracy(self.torch_logits()) - POINTS_ALLOWED

    def save(self, number: str, sparsity: float = 0) -> Path:
        path = self.folder / f"{number}-{sparsity or 'dense'}.prunery"
        checked = number == "int16"
        prunery.save(
            self.module(sparsity),
            torch.from_numpy(self.calibration if checked else self.calibration[:1]),
            path,
            self.model.classes,
            self.model.preprocess,
            quantize="int16" if checked else None,
        )
        return path


def photos_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.rglob("*") if each.suffix.lower() in SUFFIXES)


def our_rows(net: Net) -> Iterator[Row]:
    for number, sparsity in [("float32", 0), *(("int16", each) for each in (0, *SPARSITIES))]:
        bind = partial(partial, prunery.Engine(net.save(number, sparsity), 1))
        words = f"{number}, 1x1 layers at {sparsity} *" if sparsity else f"{number}, dense"
        yield Row("prunery", words, bind(net.test[:1]), *net.score(bind, sparsity))


def runtime_rows(net: Net, runtime: str) -> Iterator[Row]:
    record, ended = net.folder / "scores.json", set()
    scores = json.loads(record.read_text()) if record.exists() else {}
    for variant in RUNTIMES[runtime](net.model, net.calibration):
        if variant.ladder in ended:
            continue
        path, key = net.folder / variant.file, f"{runtime} {variant.name}"
        if not path.exists():
            variant.write(path)
        bind = variant.load(path)
        if key not in scores:
            scores[key] = net.score(bind)
            record.write_text(json.dumps(scores, indent=1))
        row = Row(runtime, variant.name, bind(net.test[:1]), *scores[key])
        if row.variant.startswith("float32") and not row.logit_error < FLOAT32_LOGIT_ERROR:
            raise SystemExit(
                f"{key} is not the same net: its logits are {row.logit_error:.2g} off."
            )
        if net.is_accurate(row) and variant.ladder:
            ended.add(variant.ladder)
        if net.is_accurate(row) and runtime == "ONNX Runtime":
            (net.folder / "web").mkdir(exist_ok=True)
            shutil.copy(path, net.folder / "web")
        yield row


def table(net: Net, timer: Timer) -> None:
    rows, notes = list(our_rows(net)), ["* Cut with no training."]
    for runtime in RUNTIMES:
        try:
            rows += runtime_rows(net, runtime)
        except NotImplementedError as operation:
            notes.append(f"{runtime} is missing: the converter here lacks {operation}.")
    rounds = timer({f"{row.runtime} {row.variant}": row.call for row in rows})
    ms = [statistics.median(each) for each in rounds.values()]
    counted = [n for n, row in enumerate(rows) if row.runtime in RUNTIMES and net.is_accurate(row)]
    best = min(counted, key=ms.__getitem__)
    print(f"Torch scores {net.accuracy(net.torch_logits()):.2f}% on {len(net.test):,} photos.")
    print(f"Medians of {len(next(iter(rounds.values())))} rounds, against {list(rounds)[best]}.")
    print(f"{'':48}{'ms':>7}{'Speed':>8}{'Accuracy':>10}{'Logit error':>13}")
    for n, row in enumerate(rows):
        remark = "  loses over a point" if row.runtime in RUNTIMES and n not in counted else ""
        print(
            f"{row.runtime:14}{row.variant:34}{ms[n]:7.3f}{ms[best] / ms[n]:7.2f}x"
            f"{row.accuracy:9.2f}%{row.logit_error:13.1e}{'  to beat' * (n == best)}{remark}"
        )
    print(*notes, sep="\n")


def start(net: Net, timer: Timer) -> None:
    """A new process, up to its answer for a JPEG. The timer runs each once before it counts."""
    photo = next(each for each in net.test_photos if each.suffix.lower() in (".jpg", ".jpeg"))
    float32 = next(RUNTIMES["ONNX Runtime"](net.model, net.calibration))
    float32.write(plain := net.folder / float32.file)
    optimised, fitting = net.folder / "optimised.onnx", net.model.preprocess
    size = net.model.graph.input_shape[:0:-1]
    script = partial(ONNX_START.format, size=size, mean=fitting.mean, std=fitting.std)
    answers = set()

    def answer(script: str, model: Path) -> None:
        answers.add(subprocess.check_output([sys.executable, "-c", script, model, photo]))

    answer(script(setting=f"options.optimized_model_filepath = {str(optimised)!r}"), plain)
    as_it_is = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
    calls = {
        "prunery int16, dense": partial(answer, ENGINE_START, net.save("int16")),
        "ONNX Runtime float32": partial(answer, script(setting=""), plain),
        "ONNX Runtime, optimised ahead": partial(answer, script(setting=as_it_is), optimised),
    }
    ms = {name: statistics.median(each) for name, each in timer(calls).items()}
    if len(answers) > 1:
        raise SystemExit(f"They disagree about {photo}: {answers}")
    best = min(list(ms.values())[1:])
    for name, each in ms.items():
        print(f"{name:32}{each:7.0f} ms{best / each:7.2f}x")


def main() -> None:
    parts = {"table": table, "start": start}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--part", choices=parts, default="table")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each net")
    parser.add_argument("--cpu-time", action="store_true", help="the table on a busy machine")
    given = parser.parse_args()
    if given.cpu_time and given.part == "start":
        parser.error("--cpu-time does not count the time of other processes.")
    clock = time.process_time if given.cpu_time else time.perf_counter
    torch.set_num_threads(1)
    for run in given.runs:
        net = Net(run, given.photos, given.out)
        shape = "x".join(map(str, net.model.graph.input_shape))
        print(f"\n{net.arch} at {shape}, on {processor_name()}, by {clock.__name__}", flush=True)
        parts[given.part](net, partial(rounds_ms, seconds=given.seconds, clock=clock))


if __name__ == "__main__":
    main()
