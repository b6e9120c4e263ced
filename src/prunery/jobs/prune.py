"""The `prune` job."""

import copy
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from prunery.errors import PruneryError, PruneryWarning
from prunery.jobs.delivery import Outcome
from prunery.jobs.inputs import Given, Inputs
from prunery.jobs.runner import Work, run_job
from prunery.jobs.search import search_within_budget
from prunery.models.weights import restore_state, state_digest
from prunery.pruning.filters import FilterChoice, choose_filters
from prunery.pruning.rescale import rescale_for_sgd
from prunery.pruning.scope import count_weights, prunable_weights
from prunery.pruning.threshold import check_sparsity
from prunery.recipes.context import Context
from prunery.recipes.pruning import pruning_phases
from prunery.recipes.training import training_phase
from prunery.reports.accuracy import at_chance, percent_right
from prunery.runs.folder import RunFolder
from prunery.runs.record import Record
from prunery.settings.prune import PruneSettings, removed_count
from prunery.training.loop import Trainer


def run_prune(
    settings: PruneSettings, out: str | Path | None = None, given: Given | None = None
) -> RunFolder | None:
    return run_job(Work("prune", _check, _train), settings, out, given or Given())


def _check(settings: PruneSettings, inputs: Inputs) -> None:
    weights = prunable_weights(inputs.model, settings.exclude)
    if settings.recipe in ("bacp", "ce-only") and not settings.augment:
        warnings.warn(
            "--no-augment leaves the SimCLR views on, since they are the method. To prune on "
            "plain images, use the default recipe or --recipe iterative.",
            PruneryWarning,
            1,
        )
    if settings.recipe == "filters":
        halved = _filters(
            replace(settings, keep=0.5), inputs.model, torch.zeros(1, *inputs.data.shape)
        )
        if not halved.masks:
            reasons = "; ".join(f"{n}: {why}" for n, why in list(halved.left_whole.items())[:5])
            raise PruneryError(f"No filter of this model can be removed safely. {reasons}.")
    elif settings.sparsity is not None:
        check_sparsity(settings.sparsity, weights, settings.layer_floor or 0)
        total, nonzero = count_weights(weights.values())
        if not settings.dense_epochs and total - nonzero > removed_count(total, settings.sparsity):
            raise PruneryError(
                f"The start is already {1 - nonzero / total:.2%} sparse, past --sparsity "
                f"{settings.sparsity}. To package it as it is, use prunery.save."
            )


def _filters(settings: Any, model: torch.nn.Module, example: torch.Tensor) -> FilterChoice:
    return choose_filters(
        model, example, settings.keep, round_to=settings.round_to, exclude=settings.exclude
    )


def _train(settings: PruneSettings, inputs: Inputs, trainer: Trainer) -> Outcome:
    model, feed = trainer.model, trainer.feed
    digest = inputs.digests["weights"]
    if settings.dense_epochs:
        phase = training_phase("dense", settings.dense_stage(), model, feed.example())
        trainer.run_stage("dense", [phase])
        digest = state_digest(model.state_dict())
        # A run that the first release began goes on as it would have there.
        if settings.rescale and Record.read(trainer.folder).checked:
            _rescale_like_a_given_start(model, inputs)
    dense = copy.deepcopy(model).eval()
    pretrained = inputs.pretrained and inputs.pretrained.to(feed.hardware.device)
    context = Context(model, feed, dense, pretrained)
    labels, dense_found = feed.data.val.labels.numpy(), feed.predict(dense, feed.data.val).numpy()
    verified = not at_chance(labels, dense_found)
    if not verified and feed.hardware.leads:
        warnings.warn(
            _chance_warning(inputs, percent_right(labels, dense_found)), PruneryWarning, 1
        )
    if not verified:
        settings = replace(settings, distill=0.0)
    facts: dict[str, Any] = {
        "recipe": settings.recipe,
        "criterion": settings.criterion,
        "dense_start": {"digest": digest, "verified": verified},
        "dense_val_accuracy": percent_right(labels, dense_found),
    }
    stage, amount = "pruned", getattr(settings, settings.amount_name)
    if settings.searches:
        facts["search"] = search_within_budget(settings, trainer, context, dense_found)
        stage, amount = facts["search"]["stage"], facts["search"]["chosen"]
    else:
        trainer.run_stage(stage, pruning_phases(settings, context))
    if settings.recipe == "filters" and amount is not None:
        choice = _filters(replace(settings, keep=amount), dense, feed.example())
        facts["filters"] = {
            name: getattr(choice, name) for name in ("asked", "achieved", "left_whole")
        }
    return Outcome(stage, dense, facts)


def _rescale_like_a_given_start(model: torch.nn.Module, inputs: Inputs) -> None:
    """So that the same dense weights give the same bits, trained here or given by --weights."""
    # The device and the layout decide the order of a sum.
    start = copy.deepcopy(model).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    rescale_for_sgd(start, torch.zeros(1, *inputs.data.shape))
    restore_state(model, start.state_dict())


def _chance_warning(inputs: Inputs, accuracy: float) -> str:
    advice = "Train it for longer (--dense-epochs)."
    if inputs.trained:
        advice = "Check the class order (--classes) and the normalisation (--mean, --std)."
    return (
        f"The dense model scores {accuracy:.1f}% in validation, no better than chance, "
        f"so nothing is distilled from it. {advice}"
    )
