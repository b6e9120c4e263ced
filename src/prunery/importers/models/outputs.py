"""Finding the class scores in whatever a model returns, and the logits behind them."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from prunery.importers.models.working_copy import copy_of
from prunery_runtime.errors import PruneryWarning, UnsupportedModelError, name_some

_USUAL_NAMES = ("logits", "logit", "out", "output", "scores", "pred", "preds", "probs")
# Keeps the logit of a probability of 0 or 1 finite, and well clear of rounding.
_MARGIN = 1e-4
# The memory of values that a model went on to compute a later layer from, as `Watch` saw it.
_FEATURES = WeakIdKeyDictionary()


def find_scores(output: object, classes: int | None = None) -> Tensor:
    candidates = _possible_scores(output, classes)
    return candidates[_only_candidate(candidates, classes)]


def _possible_scores(output: object, classes: int | None) -> dict[str, Tensor]:
    """Those with a score for each class, narrowed by name, and then by leaving features out."""
    found = {name: each for name, each in _tensors(output) if each.is_floating_point()}
    if not found:
        raise UnsupportedModelError(
            f"The model must return its class scores, and this {type(output).__name__} has none."
        )
    width = {name: each.shape[1:].numel() for name, each in found.items() if each.ndim}
    names = [name for name in width if width[name] == classes]
    names = names or [name for name in width if width[name] == 1 and classes == 2] or list(width)
    if named := [name for name in _USUAL_NAMES if name in names]:
        return {named[0]: found[named[0]]}
    least = min((width[name] for name in names), default=0)
    names = [n for n in names if width[n] == least or found[n].untyped_storage() not in _FEATURES]
    return {name: found[name] for name in names} or found


def _only_candidate(candidates: dict[str, Tensor], classes: int | None) -> str:
    """The first, if the others are only its softmax or the like."""
    first, *others = candidates
    if all(_same_answers(candidates[first], candidates[name]) for name in others):
        return first
    told_by_width = not classes and len({each.shape for each in candidates.values()}) > 1
    raise UnsupportedModelError(
        f"The model has several outputs that may be its class scores ({name_some(candidates)}). "
        f"{'Name its classes (--classes), or have' if told_by_width else 'Have'} it return the "
        'scores alone, or under the name "logits".'
    )


def _same_answers(one: Tensor, other: Tensor) -> bool:
    if one.numel() != other.numel() or not one.ndim:
        return False
    a, b = (each.detach().reshape(len(one), -1).float() for each in (one, other))
    return any(
        torch.allclose(form, y, rtol=1e-3, atol=1e-3, equal_nan=True)
        for x, y in ((a, b), (b, a))
        for form in (x, x.softmax(1), x.log_softmax(1), x.sigmoid())
    )


def _tensors(output: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        yield name, output
        return
    parts: dict[Any, Any] = {}
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    elif hasattr(output, "logits"):
        parts = {"logits": output.logits}
    elif dataclasses.is_dataclass(output) or type(output).__name__.endswith("Namespace"):
        parts = vars(output)
    for key, part in parts.items():
        yield from _tensors(part, f"{name}.{key}" if name else str(key))


def are_probabilities(scores: Tensor) -> bool:
    rows = scores.flatten(1).float()
    return rows.shape[1] > 1 and bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-3).all())


class Watch(TorchFunctionMode):
    """Holds dropout off outside training, and notes a softmax or sigmoid after the last layer."""

    def __init__(self, training: bool = False, *, notes_features: bool = True) -> None:
        super().__init__()
        self.notes_features, self.read = notes_features, WeakIdKeyDictionary()
        self.training, self.held_dropout = training, False
        # Its name, what it read and what it gave.
        self.squash: tuple[str, Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        source = args[0] if args else kwargs.get("input")
        if "dropout" in name and not self.training:
            on = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train"))
            if on is True:
                self.held_dropout = True
                return source
        result = func(*args, **kwargs)
        if self.notes_features and _is_made_from(result, source):
            self.read[source.untyped_storage()] = True
        if name in ("linear", "conv2d"):
            self.squash = None
            if self.notes_features:
                _FEATURES.update(self.read)
                self.read.clear()
        elif name in ("softmax", "sigmoid", "sigmoid_"):
            self.squash = name, source, result
        return result

    def warn_of_dropout(self) -> None:
        if self.held_dropout:
            warnings.warn(
                "The model calls dropout in eval mode too, so its answers are random. prunery "
                "scores and saves it without. Pass training=self.training to F.dropout.",
                PruneryWarning,
                2,
            )


def _is_made_from(result: object, source: object) -> bool:
    """A new value, and no view."""
    if not (isinstance(result, Tensor) and isinstance(source, Tensor)):
        return False
    dense = result.layout == source.layout == torch.strided
    return dense and result.untyped_storage() is not source.untyped_storage()


class Classifier(nn.Module):
    """A model that gives one row of scores for each image, under the model's own key names.

    In training they are logits. Otherwise an ending in a softmax or in sigmoids stays, unless
    `keeps_ending` is turned off. A single score z always becomes the two logits (0, z).
    """

    # Its names must not hide those of the model's layers.
    _wrapped: nn.Module

    def __init__(self, model: nn.Module, classes: int) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(model)[name] for name in shared}, _wrapped=model)
        self.training, self._class_count, self.keeps_ending = model.training, classes, True
        # The modes in which the model computes probabilities by some longer way of its own.
        self.probabilities_when: set[bool] = set()
        # Which of the model's outputs has the scores, in each mode.
        self.output_when: dict[bool, str] = {}

    def train(self, mode: bool = True) -> "Classifier":
        self._wrapped.train(mode)
        self.training = mode
        return self

    def output_and_scores(self, images: Tensor) -> tuple[object, Tensor, Watch]:
        """What the model returns, and its scores as rows."""
        self._wrapped.training = self.training
        with Watch(self.training, notes_features=False) as watch:
            output = self._wrapped(images)
        if self.training not in self.output_when:
            candidates = _possible_scores(output, self._class_count)
            if self.training and len(candidates) > 1:
                candidates = _as_served(self._wrapped, images, self._class_count, candidates)
            self.output_when[self.training] = _only_candidate(candidates, self._class_count)
        scores = dict(_tensors(output))[self.output_when[self.training]]
        return output, scores.reshape(len(images), -1), watch

    def forward(self, images: Tensor) -> Tensor:
        if len(images) == 1:
            # A bare squeeze() would take the batch's axis too.
            return self.forward(images.repeat(2, 1, 1, 1))[:1]
        _, scores, watch = self.output_and_scores(images)
        ending, logits = "", scores
        if watch.squash and _same_values(watch.squash[2], scores) and watch.squash[0] != "sigmoid_":
            ending, logits = watch.squash[0], watch.squash[1].reshape(scores.shape)
        elif self.training in self.probabilities_when and scores.shape[1] == 1:
            inside = scores.float() * (1 - 2 * _MARGIN) + _MARGIN
            logits = inside.log() - (1 - inside).log()
        elif self.training in self.probabilities_when:
            ending, logits = "softmax", scores.float().clamp(min=1e-30).log()
        if scores.shape[1] == 1:
            return nn.functional.pad(logits, (1, 0))
        if ending and self.keeps_ending and not self.training:
            return logits.softmax(1) if ending == "softmax" else scores
        return logits


@torch.enable_grad()
def _as_served(
    model: nn.Module, images: Tensor, classes: int, candidates: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Of the outputs in training, those that come from the same weights as the scores in use.

    Side classifiers may be returned before the main one.
    """
    trial = copy_of(model)
    weights = [each.requires_grad_() for each in trial.parameters() if each.is_floating_point()]

    def reach(scores: Tensor) -> list[bool]:
        slopes = torch.autograd.grad(scores.sum(), weights, retain_graph=True, allow_unused=True)
        return [each is not None for each in slopes]

    with Watch(notes_features=False):
        served = reach(find_scores(trial.eval()(images.clone()), classes))
    outputs = dict(_tensors(trial.train()(images.clone())))
    same = [n for n in candidates if outputs[n].requires_grad and reach(outputs[n]) == served]
    return {name: candidates[name] for name in same} or candidates


def _same_values(whole: Tensor, view: Tensor) -> bool:
    return whole.data_ptr() == view.data_ptr() and whole.numel() == view.numel()


@torch.no_grad()
def as_classifier(model: nn.Module, trial: nn.Module, images: Tensor, classes: int) -> nn.Module:
    """The model itself if it gives plain logits. `trial` is a copy of it, to run in both modes."""
    tried, classifier = Classifier(trial, classes), Classifier(model, classes)
    classifier.output_when, plain = tried.output_when, True
    for training in (False, True):
        output, scores, watch = tried.train(training).output_and_scores(images.clone())
        watch.warn_of_dropout()
        one_share = scores.shape[1] == 1 and watch.squash and 0 <= scores.min() <= scores.max() <= 1
        if one_share or are_probabilities(scores):
            classifier.probabilities_when.add(training)
        plain &= isinstance(output, Tensor) and output.shape == (len(images), classes)
        plain &= not (watch.held_dropout or classifier.probabilities_when)
        plain &= not (watch.squash and _same_values(watch.squash[2], scores))
    try:
        plain = plain and trial.eval()(images[:1].clone()).shape == (1, classes)
    except (RuntimeError, IndexError, ValueError):
        plain = False
    return model if plain else classifier
