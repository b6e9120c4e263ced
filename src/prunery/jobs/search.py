"""Finding the sparsest model within an accuracy budget, on the validation split."""

from dataclasses import replace
from typing import Any

import numpy as np

from prunery.models.weights import restore_state
from prunery.pruning.scope import sparsity_of
from prunery.recipes.context import Context
from prunery.recipes.pruning import pruning_phases
from prunery.reports.accuracy import class_table, percent_right, worst_class_drop
from prunery.settings.prune import PruneSettings
from prunery.terminal import say
from prunery.training.loop import Trainer

# Fifteen rungs take four trials.
LADDERS = {
    "sparsity": (
        0.3,
        0.5,
        0.7,
        0.8,
        0.85,
        0.9,
        0.93,
        0.95,
        0.97,
        0.98,
        0.99,
        0.995,
        0.998,
        0.999,
        0.9995,
    ),
    "keep": (0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.4, 0.35, 0.3, 0.25, 0.2, 0.1),
}


def search_within_budget(
    settings: PruneSettings, trainer: Trainer, context: Context, dense_found: np.ndarray
) -> dict[str, Any]:
    """Bisect the ladder, each trial a whole recipe from the dense model. The model is left as
    the best trial ended it, or dense if none fits."""
    model, feed, name = trainer.model, trainer.feed, settings.amount_name
    labels = feed.data.val.labels.numpy()
    ladder = list(LADDERS[name])
    if name == "sparsity":
        start = sparsity_of(trainer.weights.values())
        sizes = [weight.numel() for weight in trainer.weights.values()]
        most = 1 - sum(min(settings.layer_floor or 0, size) for size in sizes) / sum(sizes)
        ladder = [rung for rung in ladder if start < rung <= most]
    trials: list[dict[str, Any]] = []
    while ladder:
        middle = len(ladder) // 2
        amount: dict[str, Any] = {name: ladder[middle]}
        stage = f"{name}-{ladder[middle]}"
        restore_state(model, context.dense.state_dict())
        trainer.run_stage(stage, pruning_phases(replace(settings, **amount), context))
        found = feed.predict(model, feed.data.val).numpy()
        accuracy = percent_right(labels, found)
        drop = percent_right(labels, dense_found) - accuracy
        class_drop = worst_class_drop(class_table(feed.data.classes, labels, found, dense_found))
        limits = (drop, settings.max_drop), (class_drop, settings.max_class_drop)
        fits = all(limit is None or lost <= limit + 1e-9 for lost, limit in limits)
        trial = {"stage": stage, "amount": ladder[middle], "val_accuracy": accuracy}
        trials.append(trial | {"drop": drop, "class_drop": class_drop, "fits": fits})
        if feed.hardware.leads:
            say(
                f"{name} {ladder[middle]}: {-drop:+.1f} points, worst class {-class_drop:+.1f}: "
                f"{'within' if fits else 'over'} the budget"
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
