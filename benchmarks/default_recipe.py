"""Variations on the default recipe, from one dense ResNet-20, judged on validation images alone.

python benchmarks/default_recipe.py DATASET DENSE_WEIGHTS OUT [VARIANT...]
"""

import copy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from prunery.jobs.inputs import Given, gather_inputs
from prunery.objectives import Contrastive
from prunery.recipes.context import Context
from prunery.recipes.pruning import pruning_phases
from prunery.runs.folder import RunFolder
from prunery.settings.prune import PruneSettings
from prunery.training.feed import Feed
from prunery.training.hardware import open_hardware
from prunery.training.loop import Trainer
from prunery.training.monitor import Monitor

BASE = {"sparsity": 0.98, "epochs": 3, "subset": 8000, "batch_size": 64, "seed": 1}
BASE |= {"distill": 0.5, "ramp_end": 0.5, "decay": 5e-4, "layer_floor": 0, "rescale": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "base": {},
    "no-distillation": {"distill": 0},
    "ramp-end-0.3": {"ramp_end": 0.3},
    "ramp-end-0.7": {"ramp_end": 0.7},
    "decay-1e-4": {"decay": 1e-4},
    "floor-100": {"layer_floor": 100},
    "anchors": {"distill": 0},
    "seed-2": {"seed": 2},
}


def validation_accuracy(variant: str, dataset: str, weights: str, out: Path) -> float:
    values = BASE | VARIANTS[variant] | {"dataset": dataset, "weights": weights}
    settings = PruneSettings.parse(values).resolved()
    with open_hardware(settings) as hardware:
        inputs = gather_inputs(settings, Given())
        model = inputs.model.to(hardware.device)
        feed = Feed(inputs.data, hardware, settings.batch_size, False, inputs.layout)
        dense = copy.deepcopy(model).eval()
        (phase,) = pruning_phases(settings, Context(model, feed, dense))
        if variant == "anchors":
            shares = {"cross_entropy": 0.5, "finetuned": 0.25, "snapshot": 0.25}
            objective = Contrastive(model, feed.example(), {"finetuned": dense}, shares)
            phase = replace(phase, objective=lambda: objective)
        Trainer(model, feed, RunFolder(out), settings.seed, Monitor()).run_stage("pruned", [phase])
        return feed.validation_accuracy(model)


if __name__ == "__main__":
    dataset, weights, out, *chosen = sys.argv[1:]
    for name in chosen or VARIANTS:
        print(
            f"{name}: {validation_accuracy(name, dataset, weights, Path(out, name)):.2f}",
            flush=True,
        )
