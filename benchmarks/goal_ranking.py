"""--for speed against ranking by size alone, both in int16: how much faster at equal accuracy?

python benchmarks/goal_ranking.py OUT SPARSITY MILDER,SPARSER SEEDS [flags of `prune`...]

For each seed, a plain run at SPARSITY, and two with --for speed. The line through those two,
accuracy against the logarithm of time, gives their time at the plain run's accuracy. One slope
serves every seed. The models are timed in turns at the end, so a second call only times them.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from prunery.cli.flags import given_settings
from prunery.cli.parser import build_parser
from prunery.commands.prune import run_prune
from prunery.compress.timing import interleaved_ms, processor_name
from prunery.runs.folder import RunFolder
from prunery.train.recipes.recipe import Recipe
from prunery_runtime.engine.engine import Engine

TIMING_SECONDS = 20.0


def pruned(out: Path, words: list[str]) -> RunFolder:
    settings = given_settings(build_parser()[0].parse_args(["prune", *words]))
    assert isinstance(settings, Recipe)
    folder = run_prune(settings, out)
    assert folder
    return folder


def one_image(model: Path) -> Callable[[], object]:
    engine = Engine(model, 1)
    image = np.random.default_rng(0).standard_normal((1, *engine.input_shape), np.float32)
    return lambda: engine(image)


if __name__ == "__main__":
    out, sparsity, pair, seeds, *flags = sys.argv[1:]
    arms = {"plain": ["--quantize", "int16", "--sparsity", sparsity]}
    arms |= {f"speed-{each}": ["--for", "speed", "--sparsity", each] for each in pair.split(",")}
    words = {
        f"{name}-seed-{seed}": [*flags, *arm, "--seed", seed]
        for seed in seeds.split(",")
        for name, arm in arms.items()
    }
    runs = {name: pruned(Path(out, name), each) for name, each in words.items()}
    ms = interleaved_ms({name: one_image(run.model) for name, run in runs.items()}, TIMING_SECONDS)
    scores = {name: run.read_result().test_accuracy for name, run in runs.items()}
    for name, run in runs.items():
        print(f"{name}: {scores[name]:.2f}%, {ms[name]:.4f} ms, {run.model.stat().st_size:,} bytes")
    accuracy = np.reshape([scores[name] for name in runs], (-1, len(arms)))
    time = np.log([ms[name] for name in runs]).reshape(accuracy.shape)
    slope = (time[:, 1] - time[:, 2]).mean() / (accuracy[:, 1] - accuracy[:, 2]).mean()
    equal = time[:, 1:].mean(1) + slope * (accuracy[:, 0] - accuracy[:, 1:].mean(1))
    gains = np.exp(time[:, 0] - equal)
    print(f"At equal accuracy: {gains.round(2)}, {np.exp(np.log(gains).mean()):.2f}x as fast")
    print(processor_name())
