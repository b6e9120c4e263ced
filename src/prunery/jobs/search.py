"""Finding the sparsest model within an accuracy budget, on the validation split."""

import numpy as np

from prunery.models.weights import restore_state
from prunery.recipes.context import Context
from prunery.recipes.recipe import Recipe
from prunery.reports.accuracy import class_table, percent_right, worst_class_drop
from prunery.runs.result import Search, Trial
from prunery.terminal import say
from prunery.training.loop import Trainer


def search_within_budget(
    settings: Recipe, trainer: Trainer, context: Context, dense_found: np.ndarray
) -> Search:
    """Bisect the ladder, each trial a whole recipe from the dense model. The model is left as
    the best trial ended it, or dense if none fits."""
    model, feed, name = trainer.model, trainer.feed, settings.amount_name
    labels = feed.data.val.labels.numpy()
    ladder = settings.ladder(trainer.weights)
    trials: list[Trial] = []
    while ladder:
        middle = len(ladder) // 2
        stage = f"{name}-{ladder[middle]}"
        restore_state(model, context.dense.state_dict())
        trainer.run_stage(stage, settings.at(ladder[middle]).phases(context))
        found = feed.predict(model, feed.data.val).numpy()
        accuracy = percent_right(labels, found)
        drop = percent_right(labels, dense_found) - accuracy
        class_drop = worst_class_drop(class_table(feed.data.classes, labels, found, dense_found))
        limits = (drop, settings.max_drop), (class_drop, settings.max_class_drop)
        fits = all(limit is None or lost <= limit + 1e-9 for lost, limit in limits)
        trials.append(
            Trial(
                stage=stage,
                amount=ladder[middle],
                val_accuracy=accuracy,
                drop=drop,
                class_drop=class_drop,
                fits=fits,
            )
        )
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
