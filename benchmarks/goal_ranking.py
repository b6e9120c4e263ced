"""--for speed against ranking by size alone, both in int16: how much faster at equal accuracy?

python benchmarks/goal_ranking.py OUT SPARSITY MILDER,SPARSER SEEDS [flags of `prune`...]

For each seed, a plain run at SPARSITY, and two with --for speed. The line through those two,
accuracy against the logarithm of time, gives their time at the plain run's accuracy. One slope
serves every seed.
"""

import sys
from pathlib import Path

import numpy as np

from prunery.cli.flags import given_settings
from prunery.cli.parser import build_parser
from prunery.engine.engine import Engine
from prunery.jobs.goals.meter import busy_ms
from prunery.jobs.prune import run_prune
from prunery.recipes.recipe import Recipe
from prunery.timing.interleave import processor_name


def accuracy_and_ms(out: Path, words: list[str]) -> tuple[float, float]:
    settings = given_settings(build_parser()[0].parse_args(["prune", *words]))
    assert isinstance(settings, Recipe)
    folder = run_prune(settings, out)
    assert folder
    accuracy, ms = folder.read_result().test_accuracy, busy_ms(Engine(folder.model, 1), 0.5)
    print(f"{out.name}: {accuracy:.2f}%, {ms:.4f} ms", flush=True)
    return accuracy, ms


if __name__ == "__main__":
    out, sparsity, pair, seeds, *flags = sys.argv[1:]
    arms = {"plain": ["--quantize", "int16", "--sparsity", sparsity]}
    arms |= {f"speed-{each}": ["--for", "speed", "--sparsity", each] for each in pair.split(",")}
    found = np.array(
        [
            [
                accuracy_and_ms(Path(out, f"{name}-seed-{seed}"), [*flags, *arm, "--seed", seed])
                for name, arm in arms.items()
            ]
            for seed in seeds.split(",")
        ]
    )
    accuracy, time = found[..., 0], np.log(found[..., 1])
    slope = (time[:, 1] - time[:, 2]).mean() / (accuracy[:, 1] - accuracy[:, 2]).mean()
    equal = time[:, 1:].mean(1) + slope * (accuracy[:, 0] - accuracy[:, 1:].mean(1))
    gains = np.exp(time[:, 0] - equal)
    print(f"At equal accuracy: {gains.round(2)}, {np.exp(np.log(gains).mean()):.2f}x as fast")
    print(processor_name())
