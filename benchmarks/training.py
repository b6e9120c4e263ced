"""prunery's loop beside the papers' way, in one run, taking turns by epoch.

python benchmarks/training.py train|prune FLAGS...    (the flags of that command)

Each side has a process of its own, so that neither inherits the other's allocator settings.
"""

import argparse
import copy
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import papers_way
import torch

from prunery.cli.flags import given_settings
from prunery.cli.parser import build_parser
from prunery.commands.inputs.gather import Given, gather_inputs
from prunery.compress.timing import processor_name
from prunery.train.feed import Feed
from prunery.train.hardware import Hardware, choose_device, open_hardware
from prunery.train.phase import Phase
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.registry import settings_for
from prunery.train.recipes.training import TrainSettings
from prunery.train.step import TrainingStep

WAYS = ("the papers' way", "prunery")


def our_way(model: torch.nn.Module, feed: Feed, phase: Phase, seed: int) -> Iterator[None]:
    steps, objective = (
        phase.epochs * feed.steps_per_epoch,
        phase.objective().to(feed.hardware.device),
    )
    for completed in (1, 2):
        objective.end_epoch(model, completed)
    pruner = phase.pruner(steps)
    step = TrainingStep(model, objective, pruner, phase, feed.normalise, feed.hardware)
    for epoch in range(phase.epochs):
        step.begin_epoch()
        for number, batch in enumerate(feed.epoch(seed + epoch), epoch * feed.steps_per_epoch):
            step(*batch, phase.optimisation.rate_at(number, steps))
        step.mean_losses()
        yield


def train_by_turns(way: str, settings: Any, hardware: Hardware, pipe: Connection) -> None:
    inputs = gather_inputs(settings, Given())
    settings = settings.resolve(inputs.start)
    model, data = inputs.model.to(hardware.device), inputs.data
    feed = Feed(data, hardware, settings.batch_size, False, inputs.layout)
    if isinstance(settings, TrainSettings):
        phase = settings.phase("train", model, feed.example())
    else:
        dense = copy.deepcopy(model).eval()
        shares = {"pretrained_loss_weight": 0.25, "pretrained": True}
        bacp = settings_for("prune", settings.as_dict() | shares).resolve(inputs.start)
        phase = bacp.phases(Context(model, feed, dense, dense))[0]
    if way == "prunery":
        epochs = our_way(model, feed, phase, settings.seed)
    else:
        model.to(memory_format=torch.contiguous_format)
        sparsity = getattr(settings, "sparsity", None)
        epochs = papers_way.train(model, data, phase, settings.batch_size, hardware, sparsity)
    pipe.send(phase.epochs)
    while pipe.recv():
        started = time.perf_counter()
        next(epochs)
        pipe.send(feed.steps_per_epoch * feed.rank_batch / (time.perf_counter() - started))
    pipe.send(feed.validation_accuracy(model))


def worker(way: str, arguments: argparse.Namespace, pipe: Connection) -> None:
    settings = given_settings(arguments)
    if way == "prunery":
        with open_hardware(settings) as hardware:
            train_by_turns(way, settings, hardware, pipe)
    else:
        torch.backends.cudnn.benchmark = True
        train_by_turns(way, settings, Hardware(choose_device(settings.device)), pipe)


def ask(pipe: Connection, another_epoch: bool) -> float:
    pipe.send(another_epoch)
    return pipe.recv()


def main() -> None:
    arguments, context = build_parser()[0].parse_args(), multiprocessing.get_context("fork")
    pipes = {}
    for way in WAYS:
        pipes[way], theirs = context.Pipe()
        context.Process(target=worker, args=(way, arguments, theirs)).start()
        theirs.close()
    (epochs,) = {pipe.recv() for pipe in pipes.values()}
    rates = [{way: ask(pipes[way], True) for way in WAYS} for _ in range(epochs)]
    medians = [statistics.median(rate[way] for rate in rates) for way in WAYS]
    for way, median in zip(WAYS, medians, strict=True):
        print(f"{way}: {median:.0f} images a second, validation {ask(pipes[way], False):.2f}%")
    print(
        f"{medians[1] / medians[0]:.2f}x on {processor_name()}, {torch.get_num_threads()} threads"
    )


if __name__ == "__main__":
    main()
