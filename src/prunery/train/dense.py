"""Training on the task, for `train` and for the dense stage of `prune`."""

from dataclasses import replace

from prunery.importers.models.weights import restore_state
from prunery.importers.models.working_copy import copy_of
from prunery.terminal import say
from prunery.train.divergence import far_below
from prunery.train.linear_probe import fit_classifier
from prunery.train.loop import Trainer
from prunery.train.recipes.training import TrainSettings
from prunery.train.warm_start import prepare_for_optimizer
from prunery_runtime.errors import PruneryError


def train_dense(stage: str, settings: TrainSettings, trainer: Trainer) -> None:
    """Stops if a start that had learnt something ends far below a linear head on it."""
    model, feed = trainer.model, trainer.feed
    phase = settings.phase(stage, model, feed.example())
    if settings.starts_learnt:
        prepare_for_optimizer(model, feed, settings, phase.augmentation)
    if not (settings.fine_tunes or (settings.starts_learnt and settings.linear_check)):
        trainer.run_stage(stage, [phase])
        return
    probe = copy_of(model)
    fit_classifier(probe, feed)
    start, linear = map(feed.validation_accuracy, (model, probe))
    if settings.fine_tunes and (linear > start or not settings.starts_trained):
        restore_state(model, probe.state_dict())
        start = linear
    del probe
    if feed.hardware.leads:
        say(f"A linear head on the frozen net scores {linear:.1f}% in validation.")
    if settings.linear_check:
        phase = replace(phase, start_accuracy=start)
    trainer.run_stage(stage, [phase])
    accuracy = feed.validation_accuracy(model)
    if settings.linear_check and far_below(accuracy, linear, len(feed.data.val)):
        raise PruneryError(
            f"Training left the model at {accuracy:.1f}% in validation, where a linear head on the "
            f"frozen net scores {linear:.1f}%, so the run stops with no model. {_cause(settings)} "
            "Give another --out too."
        )


def _cause(settings: TrainSettings) -> str:
    usual = TrainSettings.request({"batch_size": settings.batch_size}).resolve(settings.start)
    if (settings.optimizer, settings.lr) != (usual.optimizer, usual.lr):
        return (
            f"The likely cause is {settings.optimizer} at a rate of {settings.lr:g}: leave the "
            "optimiser and the rate to their defaults."
        )
    if settings.augment:
        return "If a crop or a mirror image can change a photo's class, give --no-augment."
    return "Give a larger --batch-size, or a lower rate."
