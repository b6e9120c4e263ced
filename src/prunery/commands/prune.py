"""The `prune` job."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import nn

from prunery.commands.inputs.gather import Given, Inputs
from prunery.commands.run.finish import Outcome
from prunery.commands.run.runner import run_job
from prunery.compress.build import draft
from prunery.compress.search.building import Builder, CostSteps
from prunery.compress.search.descent import bisect, descend
from prunery.compress.search.loop import Strategy, pick, search
from prunery.compress.search.measurements import Measurements
from prunery.compress.search.steering import STOP, Steering
from prunery.export.board.lowering import lower
from prunery.importers.models.weights import state_digest
from prunery.importers.models.working_copy import copy_of
from prunery.runs.folder import RunFolder
from prunery.runs.limits import Limits
from prunery.runs.report.accuracy import at_chance, percent_right
from prunery.runs.report.budgets import VAL_WAS_SEEN
from prunery.runs.result import JobFacts, goal_record, search_record
from prunery.train.dense import train_dense
from prunery.train.feed import Feed
from prunery.train.loop import Trainer
from prunery.train.recipes.recipe import Context, Recipe
from prunery.train.recipes.straight_through import StraightThrough
from prunery.train.warm_start import prepare_for_optimizer
from prunery_runtime.errors import PruneryWarning

_ENOUGH_TO_TELL = 20
_TEST_IMAGES = 1000
_BY_LUCK = 0.01
_ALL_BUT_PERFECT = 0.99


def run_prune(
    settings: Recipe, out: str | Path | None = None, given: Given | None = None
) -> RunFolder | None:
    return run_job(settings, out, given or Given(), _train, _check)


def _check(settings: Recipe, inputs: Inputs) -> None:
    settings.check_start(inputs.model, torch.zeros(1, *inputs.data.shape))
    if Limits.of(settings.as_dict()).target:
        # It refuses a net that boards cannot run, before any training.
        lower(draft(inputs.model, inputs.data, int16=True))


def _train(settings: Recipe, inputs: Inputs, trainer: Trainer) -> Outcome:
    model, feed = trainer.model, trainer.feed
    digest = inputs.digests["weights"]
    if settings.dense_epochs:
        train_dense("dense", settings.dense_stage(), trainer)
        digest = state_digest(model.state_dict())
    if settings.dense_epochs or settings.starts_learnt:
        prepare_for_optimizer(model, feed, settings, settings.augmentation(settings.augment))
    dense = copy_of(model).eval()
    pretrained = inputs.pretrained and inputs.pretrained.to(feed.hardware.device)
    labels, dense_found = feed.data.val.labels.numpy(), feed.predict(dense, feed.data.val).numpy()
    verified = not at_chance(labels, dense_found)
    if not verified and feed.hardware.leads:
        warnings.warn(
            _chance_warning(inputs, percent_right(labels, dense_found)), PruneryWarning, 1
        )
    context = Context(model, feed, dense, pretrained, dense_at_chance=not verified)
    facts: JobFacts = {
        **settings.method(),
        "dense_start": {"digest": digest, "verified": verified},
        "dense_val_accuracy": percent_right(labels, dense_found),
    }
    goal = settings.goal if isinstance(settings, StraightThrough) else None
    if not (goal or settings.searches):
        trainer.run_stage("pruned", settings.phases(context))
        return Outcome("pruned", dense, facts | settings.facts(context))
    if inputs.trained and _val_was_seen(feed, dense, dense_found):
        facts["val_was_seen"] = True
        if settings.searches and feed.hardware.leads:
            warnings.warn(VAL_WAS_SEEN, PruneryWarning, 1)
    stage, found = _search(settings, goal, trainer, context, dense_found)
    return Outcome(stage, dense, facts | found)


def _search(
    settings: Recipe, goal: str | None, trainer: Trainer, context: Context, dense_found: np.ndarray
) -> tuple[str, JobFacts]:
    """The stage that is picked, and what the result records of the search."""
    limits, quantized = Limits.of(settings.as_dict()), settings.quantize == "int16"
    measurements = Measurements(trainer, context.dense, dense_found, quantized, goal, limits.target)
    # Beside a sparsity or a budget of accuracy, a board's room only judges the delivered model.
    aims = limits
    strategy: Strategy = partial(bisect, settings, context, trainer.weights)
    if goal and isinstance(settings, StraightThrough):
        steps = CostSteps(settings, context, measurements)
        aims = limits if settings.limited else limits._replace(max_ram=None, max_flash=None)
        strategy = partial(descend, steps, aims) if settings.searches else Steering(steps, aims)
    builder = Builder(context.dense, measurements)
    candidates = search(strategy, aims, builder.build, trainer.hardware.leads)
    best = pick(candidates, aims)
    stages = builder.load(best["name"] if best else None)
    stage = stages[-1] if stages else "dense"
    if goal:
        points = measurements.named(STOP) + candidates
        return stage, {"goal": goal_record(goal, limits, len(dense_found), points, stages)}
    record = search_record(settings.amount_name, limits, candidates, stage)
    pruned = {} if record["chosen"] is None else settings.at(record["chosen"]).facts(context)
    return stage, {"search": record, **pruned}


def _chance_warning(inputs: Inputs, accuracy: float) -> str:
    advice = "Train it for longer (--dense-epochs)."
    if inputs.trained:
        advice = "Check the class order (--classes) and the normalisation (--mean, --std)."
    if (count := len(inputs.data.val)) < _ENOUGH_TO_TELL:
        advice += f" Or give more validation images (--val): {count} are too few to be sure."
    return (
        f"The dense model scores {accuracy:.1f}% in validation, no better than chance, "
        f"so nothing is distilled from it. {advice}"
    )


def _val_was_seen(feed: Feed, model: nn.Module, found: np.ndarray) -> bool:
    """`found` holds the model's answers in validation. This warns, and chooses nothing."""
    data = feed.data
    if data.unlabelled or not data.val_from_train:
        return False
    right = found == data.val.labels.numpy()
    if data.test_from_train:
        # Nothing is surely unseen, so there is nothing to compare with.
        return bool(right.mean() >= _ALL_BUT_PERFECT)
    test = data.test.select(data.test.spread(_TEST_IMAGES))
    mistakes, others = int((~right).sum()), int((feed.predict(model, test) != test.labels).sum())
    # Fisher's exact test: would so few of all the mistakes fall among the validation images?
    chance = hypergeom.cdf(mistakes, len(right) + len(test), mistakes + others, len(right))
    return bool(chance < _BY_LUCK)
