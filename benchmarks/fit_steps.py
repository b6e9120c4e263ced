"""What each step of `fit` adds, at the cost of the model that a run delivered.

python benchmarks/fit_steps.py RUN [EPOCHS]

Each cut is made from the run's tuned start, and gets the same budget by the cost formulas.
"""

import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from prunery.commands.fit import _Job
from prunery.compress.build import draft, unshrunk
from prunery.compress.fit.building import BASELINE_STAGE, Builder, start_of
from prunery.compress.fit.clock import Clock
from prunery.compress.fit.starts import BASELINE
from prunery.objectives import CrossEntropy
from prunery.pruning.by_cost import CostBudget, CostLimit
from prunery.pruning.criteria import layer_scales
from prunery.runs.folder import RunFolder
from prunery.runs.record import Record
from prunery.runs.report.accuracy import percent_right
from prunery.runs.settings.fit import FitSettings
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.refitting import Refitter
from prunery_runtime.graph.model_file import encode_model


def show(builder: Builder, words: str) -> None:
    model, feed, measurements = builder.trainer.model, builder.trainer.feed, builder.measurements
    test, file = feed.data.test, draft(model, feed.data, int16=True)
    accuracy = percent_right(test.labels.numpy(), feed.predict(model, test).numpy())
    speed = measurements.baseline_ms / measurements.latency_ms(file)
    print(f"{words:52}{accuracy:6.2f}%{speed:6.1f}x{len(encode_model(file)) / 1e3:8.0f} KB")


def steps(builder: Builder, delivered: str, epochs: int) -> None:
    trainer, measurements = builder.trainer, builder.measurements
    start = start_of(builder.records[delivered])
    builder.enter(BASELINE, BASELINE_STAGE)
    measurements.adopt_baseline()
    show(builder, "The baseline's weights, in the engine")
    model = builder.enter(start, delivered)
    costs = measurements.formulas(unshrunk(model, measurements.data).graph)
    masks = measurements.masks()
    kept = {goal: each.of_weights(masks) / each.of_dense(masks) for goal, each in costs.items()}
    limits = [CostLimit(each, each.of_weights(masks)) for each in costs.values()]
    budget, removed = CostBudget(costs["size"], limits, 1 - kept["size"]), 1 - kept["size"]

    model = builder.enter(start, start.name)
    show(builder, f"The chosen start, {start.name}, tuned")
    scales = layer_scales(model, trainer.weights)
    scores = {name: each.detach().abs() / scales[name] for name, each in trainer.weights.items()}
    for weight, mask in zip(trainer.weights.values(), budget.masks(scores, removed), strict=True):
        weight.detach().mul_(mask)
    show(builder, "Weights cut by magnitude")
    model, images = builder.enter(start, start.name), builder.photos.augmentation(start.side)
    Refitter(Context(model, trainer.feed, model), (), images).cut(budget, removed)
    show(builder, "Weights cut and re-fitted")
    builder.enter(start, start.name)
    builder.cut(start, kept)
    show(builder, "Blocks, channels and weights cut and re-fitted")
    builder.probes["cut"] = trainer.model.state_dict()
    for words in "on the labels", "with the tuned net as teacher":
        builder.enter(start, "cut")
        (phase,) = builder.recovery(start, start.name, epochs, torch.inf)
        if words == "on the labels":
            phase = replace(phase, objective=partial(CrossEntropy, label_smoothing=0.1))
        trainer.run_stage(words, [phase])
        show(builder, f"Then {epochs} epochs {words}")


def main(run: str, epochs: str = "4") -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = RunFolder(shutil.copytree(run, Path(scratch, "run")))
        delivered, record = folder.read_result().stage, Record.read(folder)
        settings = FitSettings.parse(record.values(folder) | {"minutes": 10_000})
        job = _Job(settings, folder, Clock(settings.minutes, time.monotonic()), None, stack)
        steps(job.open(), delivered, int(epochs))


if __name__ == "__main__":
    main(*sys.argv[1:])
