"""A WebAssembly export in Chromium: its download, its time on one thread beside the dense model
in onnxruntime-web, and how often it gives Python's label.

npm install onnxruntime-web
python benchmarks/web.py MODEL DENSE --dataset FOLDER [--only time|labels]
python benchmarks/web.py OUT/RUN/int16-0.7.prunery OUT/RUN/web --only time

DENSE is a model file, or a folder of ONNX files such as small_nets.py leaves.
"""

import argparse
import tempfile
from pathlib import Path

from browser import in_browser

import prunery
from prunery.commands.export import export_model
from prunery.compress.timing import processor_name
from prunery.export.destination import write_files
from prunery.export.portable.wasm_export import wasm_export
from prunery_runtime.graph.model_file import read_model
from prunery_runtime.images.decode import SUFFIXES

RUNTIME_FILES = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
# Runtimes take turns, and the first rounds, in which the browser still optimises, do not count.
TIMING = """
const ort = await import("./runtime/ort.wasm.min.mjs"), { load } = await import("./model.js");
ort.env.wasm.numThreads = 1;
const model = await load();
const noise = (shape) => Float32Array.from({ length: shape.reduce((a, b) => a * b) }, Math.random);
const image = noise(model.inputShape), timed = { "this export": () => model.run(image) };
for (const name of given.names) {
  const session = await ort.InferenceSession.create(`dense/${name}.onnx`);
  const shape = [1, ...session.inputMetadata[0].shape.slice(1)];
  const images = new ort.Tensor("float32", noise(shape), shape);
  timed[`dense ${name}, onnxruntime-web ${ort.env.versions.web}`] = () => session.run({ images });
}
const turns = Object.keys(timed).map(() => []);
for (let round = -5; round < given.rounds; round++)
  for (const [n, call] of Object.values(timed).entries()) {
    await call();
    let calls = 0, ms = 0;
    for (const start = performance.now(); ms < 40; ms = performance.now() - start)
      await call(), calls++;
    if (round >= 0) turns[n].push(ms / calls);
  }
const median = (times) => times.sort((a, b) => a - b)[times.length >> 1];
return Object.fromEntries(Object.keys(timed).map((name, n) => [name, median(turns[n])]));
"""
LABELLING = """
const { load, decode } = await import("./model.js"), model = await load(), found = [];
for (let n = 0; n < given; n++)
  found.push(model.predict(await decode(await (await fetch(`photos/${n}`)).blob())));
return found;
"""


def time_runtimes(folder: Path, dense: Path, dataset: Path, runtime: Path, rounds: int) -> None:
    (folder / "runtime").symlink_to(runtime.resolve() / "dist")
    if dense.is_dir():
        (folder / "dense").symlink_to(dense.resolve())
    else:
        (folder / "dense").mkdir()
        export_model(dense, "onnx", folder / "dense/float32.onnx")
        export_model(dense, "onnx", folder / "dense/int8.onnx", "int8", str(dataset))
    files = sorted(folder.glob("dense/*.onnx"))
    size = sum((folder / "runtime" / name).stat().st_size for name in RUNTIME_FILES)
    for file in files:
        print(f"Dense {file.stem}: {file.stat().st_size:,} bytes, and {size:,} of runtime")
    times = in_browser(folder, TIMING, {"names": [file.stem for file in files], "rounds": rounds})
    for name, ms in times.items():
        print(f"  {name}: {ms:.3f} ms, {ms / times['this export']:.2f}x")
    ours = times.pop("this export")
    print(f"Against the fastest: {min(times.values()) / ours:.2f}x")


def compare_labels(folder: Path, model: Path, dataset: Path) -> None:
    photos = sorted(each for each in dataset.rglob("*") if each.suffix.lower() in SUFFIXES)
    (folder / "photos").mkdir()
    for number, photo in enumerate(photos):
        (folder / "photos" / str(number)).symlink_to(photo.resolve())
    found = in_browser(folder, LABELLING, len(photos), seconds=1800)
    pairs = list(zip(found, prunery.Engine(model, 1).predict(photos), strict=True))
    gap = max(abs(web["probability"] - python.probability) for web, python in pairs)
    same = sum(web["label"] == python.label for web, python in pairs)
    print(f"Python's label for {same:,} of {len(photos):,} photos; probabilities within {gap:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("dense", type=Path)
    parser.add_argument("--dataset", type=Path)
    parser.add_argument("--runtime", type=Path, default=Path("node_modules/onnxruntime-web"))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", choices=("time", "labels"))
    given = parser.parse_args()
    if not given.dataset and not (given.only == "time" and given.dense.is_dir()):
        parser.error("--dataset is needed, to calibrate int8 or to compare labels.")
    print(processor_name())
    with tempfile.TemporaryDirectory() as scratch:
        folder, size = Path(scratch), given.model.stat().st_size
        files = wasm_export(read_model(given.model, keep_sparse=True))
        sizes = write_files(folder, files)
        # As for onnxruntime-web, no page is counted.
        download = sizes["model.wasm"] + sizes["model.js"]
        print(f"Download: {download:,} bytes, the model file's {size:,} and {download - size:,}")
        if given.only != "labels":
            time_runtimes(folder, given.dense, given.dataset, given.runtime, given.rounds)
        if given.only != "time":
            compare_labels(folder, given.model, given.dataset)
