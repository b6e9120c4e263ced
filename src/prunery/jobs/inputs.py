"""Gathering a run's model and data, and finding every fault in them before any training."""

import copy
import operator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunery.convert.capture import capture
from prunery.data.dataset import Data
from prunery.errors import PruneryError
from prunery.images.preprocess import Preprocess
from prunery.jobs.data_inputs import load_data
from prunery.models import build
from prunery.models.surgery import input_channels
from prunery.models.weights import load_state, read_state, state_digest
from prunery.pruning.rescale import rescale_for_sgd
from prunery.pruning.scope import prunable_weights
from prunery.settings.run import RunSettings
from prunery.training.monitor import require_wandb


@dataclass(frozen=True)
class Given:
    """Objects from Python that stand in for `--arch` and `--dataset`."""

    model: nn.Module | None = None
    data: dict[str, Any] = field(default_factory=dict)

    def fingerprint(self) -> list[object]:
        """What tells these objects from others, for naming a run folder."""
        parts = [str(part) if isinstance(part, str | Path) else part for part in self.data.values()]
        sizes = [p if isinstance(p, str) else operator.length_hint(p) for p in parts]
        return [*([state_digest(self.model.state_dict())] if self.model else []), *sizes]


@dataclass(frozen=True)
class Inputs:
    model: nn.Module
    data: Data
    # The ImageNet backbone, if the run has one, and whether `model` has been trained on the task.
    pretrained: nn.Module | None
    trained: bool
    digests: dict[str, str | None]
    layout: torch.memory_format


def gather_inputs(settings: RunSettings, given: Given) -> Inputs:
    if settings.wandb:
        require_wandb()
    if given.model is None:
        build.check_arch(settings.arch)
    start = read_state(settings.weights) if settings.weights else None
    imagenet = None
    if settings.pretrained:
        imagenet = build.pretrained_state(settings.arch, settings.pretrained_weights)
    data = load_data(
        settings, given.data, _channels(settings, given), _normalisation(settings, given)
    )
    torch.manual_seed(settings.seed)
    if given.model is None:
        model = build.build_model(
            settings.arch,
            len(data.classes),
            data.shape,
            pretrained=imagenet,
            small_stem=settings.small_stem,
        )
    else:
        prunable_weights(given.model, settings.exclude)
        model = copy.deepcopy(given.model).float().cpu()
    pretrained = None if imagenet is None else copy.deepcopy(model)
    if pretrained is not None and imagenet is not None and given.model is not None:
        build.load_backbone(pretrained, imagenet)
    if start is not None:
        load_state(model, start, settings.weights)
    trained = start is not None or given.model is not None
    prunable_weights(model, settings.exclude)
    _check_outputs(model, data)
    digests = {
        "dataset": data.digest,
        "weights": state_digest(model.state_dict()) if trained else None,
        "pretrained_weights": None if imagenet is None else state_digest(imagenet),
    }
    if settings.rescale and (trained or settings.pretrained):
        rescale_for_sgd(model, torch.zeros(1, *data.shape))
    layout = _training_layout(model, data)
    model.requires_grad_().to(memory_format=layout)  # type: ignore[call-overload]
    return Inputs(model, data, pretrained, trained, digests, layout)


def _normalisation(settings: RunSettings, given: Given) -> Preprocess | None:
    """What the model's library expects of colour images, if it has one."""
    if given.model is not None:
        return build.module_normalisation(given.model)
    if settings.pretrained or build.is_from_library(settings.arch):
        return build.library_normalisation(settings.arch)
    return None


def _channels(settings: RunSettings, given: Given) -> int | None:
    """How many channels the model takes; None if it will be built to suit the images."""
    if given.model is not None:
        return input_channels(given.model)
    if settings.pretrained or build.is_from_library(settings.arch):
        return 3
    if ":" in settings.arch:
        return input_channels(build.build_model(settings.arch, 2, (3, 1, 1)))
    return None


def _check_outputs(model: nn.Module, data: Data) -> None:
    outputs = capture(model, torch.zeros(1, *data.shape)).output_shape
    if outputs != (len(data.classes), 1, 1):
        raise PruneryError(
            f"The model gives {outputs[0] if outputs[1:] == (1, 1) else outputs} outputs for an "
            f"image, but the dataset has {len(data.classes)} classes. If the model knows more "
            "classes than the dataset has, name them all, in its order, with --classes."
        )


def _training_layout(model: nn.Module, data: Data) -> torch.memory_format:
    """Channels-last is faster, but a model that flattens with `view` cannot run in it."""
    for layout in (torch.channels_last, torch.contiguous_format):
        trial = copy.deepcopy(model).train().to(memory_format=layout)  # type: ignore[call-overload]
        try:
            with torch.no_grad():
                logits = trial(torch.zeros(2, *data.shape).clone(memory_format=layout))
        except RuntimeError as error:
            failure = str(error)
            continue
        if isinstance(logits, torch.Tensor):
            return layout
        failure = f"it returns a {type(logits).__name__}; turn off any auxiliary outputs"
    raise PruneryError(f"The model cannot be trained: {failure}.")
