"""Finding the sparsest model within an accuracy budget, on the validation split."""

from typing import Any

import numpy as np
import torch

from prunery.compress.deliverable import Candidates
from prunery.importers.models.weights import restore_state
from prunery.runs.report.accuracy import fits_budget
from prunery.runs.result import Search, Trial
from prunery.terminal import say
from prunery.train.loop import Trainer
from prunery.train.recipes.recipe import Context, Recipe


def search_within_budget(
    settings: Recipe, trainer: Trainer, context: Context, dense_found: np.ndarray
) -> Search:
    """Bisect the ladder, each trial a whole recipe from the dense model. The model is left as
    the best trial ended it, or dense if none fits."""
    model, feed, name = trainer.model, trainer.feed, settings.amount_name
    candidates = Candidates(trainer, dense_found, settings.quantize == "int16")
    ladder = settings.ladder(trainer.weights)
    trials: list[Trial] = []
    while ladder:
        middle = len(ladder) // 2
        amount = ladder[middle]
        stage = f"{name}-{amount}"
        restore_state(model, context.dense.state_dict())
        trainer.run_stage(stage, settings.at(amount).phases(context))
        with torch.random.fork_rng(devices=[]):
            measured: Any = candidates.keep(stage) if feed.hardware.leads else None
        trial: Trial = feed.hardware.from_leader(measured) | {"stage": stage, "amount": amount}
        fits = trial["fits"] = fits_budget(trial, settings.max_drop, settings.max_class_drop)
        trials.append(trial)
        if feed.hardware.leads:
            say(
                f"{name} {amount}: {0 - trial['drop']:+.1f} points, worst class "
                f"{0 - trial['class_drop']:+.1f}: "
                + trial.get("fault", f"{'within' if fits else 'over'} the budget")
            )
        ladder = ladder[middle + 1 :] if fits else ladder[:middle]
    best = next((trial for trial in reversed(trials) if trial["fits"]), None)
    if best:
        trainer.run_stage(best["stage"], [])
    else:
        restore_state(model, context.dense.state_dict())
    return {
        "setting": name,
        "max_drop": settings.max_drop,
        "max_class_drop": settings.max_class_drop,
        "trials": trials,
        "chosen": best["amount"] if best else None,
        "stage": best["stage"] if best else "dense",
    }
