"""The default recipe with one thing changed at a time, judged on validation images alone.

python benchmarks/default_recipe.py CASE DATASET DENSE_WEIGHTS OUT [VARIANT...]
"""

import copy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from prunery.commands.inputs.gather import Given, gather_inputs
from prunery.objectives import Contrastive
from prunery.runs.folder import RunFolder
from prunery.train.feed import Feed
from prunery.train.hardware import open_hardware
from prunery.train.loop import Trainer
from prunery.train.monitor import Monitor
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.registry import settings_for

CASES: dict[str, dict[str, Any]] = {
    "resnet20": {"sparsity": 0.98, "epochs": 3, "subset": 8000, "batch_size": 64},
    "resnet18": {"sparsity": 0.999, "epochs": 2, "subset": 20000, "pretrained": True}
    | {"arch": "timm:resnet18.a1_in1k"},
}
BASE = {"lr": 0.1, "seed": 1}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "seed-2": {"seed": 2},
    "no-distillation": {"distill": 0},
    "anchors": {"distill": 0},
    "ramp-end-0.5": {"ramp_end": 0.5},
    "ramp-end-0.85": {"ramp_end": 0.85},
    "cubic-ramp": {"ramp": "cubic"},
    "decay-5e-4": {"decay": 5e-4},
    "lr-0.02": {"lr": 0.02},
    "no-floor": {"layer_floor": 0},
    "no-filter-clip": {"filter_clip": 0},
    "no-idle-first": {"idle_first": False},
}


def validation_accuracy(case: str, variant: str, dataset: str, weights: str, out: Path) -> float:
    values = BASE | CASES[case] | VARIANTS[variant] | {"dataset": dataset, "weights": weights}
    settings = settings_for("prune", values)
    with open_hardware(settings) as hardware:
        inputs = gather_inputs(settings, Given())
        settings = settings.resolve(inputs.start)
        model = inputs.model.to(hardware.device)
        feed = Feed(inputs.data, hardware, settings.batch_size, False, inputs.layout)
        dense = copy.deepcopy(model).eval()
        (phase,) = settings.phases(Context(model, feed, dense))
        if variant == "anchors":
            shares = {"cross_entropy": 0.5, "finetuned": 0.25, "snapshot": 0.25}
            objective = Contrastive(model, feed.example(), {"finetuned": dense}, shares)
            phase = replace(phase, objective=lambda: objective)
        Trainer(model, feed, RunFolder(out), settings.seed, Monitor()).run_stage("pruned", [phase])
        return feed.validation_accuracy(model)


if __name__ == "__main__":
    case, dataset, weights, out, *chosen = sys.argv[1:]
    for name in chosen or VARIANTS:
        accuracy = validation_accuracy(case, name, dataset, weights, Path(out, case, name))
        print(f"{case}, {name}: {accuracy:.2f}", flush=True)
