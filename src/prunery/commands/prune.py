"""The `prune` job."""

import warnings
from pathlib import Path

import torch

from prunery.commands.inputs.gather import Given, Inputs
from prunery.commands.run.finish import Outcome
from prunery.commands.run.runner import run_job
from prunery.compress.search.bisection import search_within_budget
from prunery.compress.search.pursue import pursue
from prunery.compress.search.seen import val_was_seen
from prunery.importers.models.weights import state_digest
from prunery.importers.models.working_copy import copy_of
from prunery.runs.folder import RunFolder
from prunery.runs.report.accuracy import at_chance, percent_right
from prunery.runs.report.budgets import SEEN
from prunery.runs.result import JobFacts
from prunery.train.dense import train_dense
from prunery.train.loop import Trainer
from prunery.train.readying import ready_for_optimizer
from prunery.train.recipes.recipe import Context, Recipe
from prunery.train.recipes.straight_through import StraightThrough
from prunery_runtime.errors import PruneryWarning

_ENOUGH_TO_TELL = 20


def run_prune(
    settings: Recipe, out: str | Path | None = None, given: Given | None = None
) -> RunFolder | None:
    return run_job(settings, out, given or Given(), _train, _check)


def _check(settings: Recipe, inputs: Inputs) -> None:
    settings.check_start(inputs.model, torch.zeros(1, *inputs.data.shape))


def _train(settings: Recipe, inputs: Inputs, trainer: Trainer) -> Outcome:
    model, feed = trainer.model, trainer.feed
    digest = inputs.digests["weights"]
    if settings.dense_epochs:
        train_dense("dense", settings.dense_stage(), trainer)
        digest = state_digest(model.state_dict())
    if settings.dense_epochs or settings.starts_learnt:
        ready_for_optimizer(model, feed, settings, settings.augmentation(settings.augment))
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
    stage = "pruned"
    amount: float | None = settings.amount
    aimed = settings if isinstance(settings, StraightThrough) and settings.goal else None
    if (aimed or settings.searches) and inputs.trained and val_was_seen(feed, dense, dense_found):
        facts["val_was_seen"] = True
        if settings.searches and feed.hardware.leads:
            warnings.warn(SEEN, PruneryWarning, 1)
    if aimed:
        facts["goal"] = pursue(aimed, trainer, context)
        stage = (facts["goal"]["stages"] or ["dense"])[-1]
    elif settings.searches:
        facts["search"] = search_within_budget(settings, trainer, context, dense_found)
        stage, amount = facts["search"]["stage"], facts["search"]["chosen"]
    else:
        trainer.run_stage(stage, settings.phases(context))
    if amount is not None:
        facts |= settings.at(amount).facts(context)
    return Outcome(stage, dense, facts)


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
