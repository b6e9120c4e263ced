"""An ONNX file as a run's model or as a model file, with the preprocessing that it lacks."""

import copy
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from prunery.data.dataset import Data
from prunery.deliver import save
from prunery.errors import PruneryError, PruneryWarning
from prunery.images.preprocess import PIXELS, Preprocess
from prunery.jobs.data_inputs import load_data
from prunery.jobs.labelled import batches
from prunery.models.answers import answers
from prunery.models.outputs import Classifier
from prunery.onnx_import.batch_norm import restore_batch_norm
from prunery.onnx_import.importer import import_onnx
from prunery.onnx_import.module import OnnxModel
from prunery.onnx_import.reading import read_onnx
from prunery.reports.accuracy import at_chance, percent_right
from prunery.settings.run import RunSettings

_TRIAL_IMAGES, _CALIBRATION_IMAGES = 128, 256
_FLAGS = f"--pixels ({', '.join(PIXELS)}) or --mean and --std"


def onnx_start(
    settings: RunSettings, model: OnnxModel | None, parts: dict[str, Any]
) -> tuple[OnnxModel, Data]:
    """The model, from `--arch` unless it is given, and the images as it takes them."""
    model, data = _with_data(settings, copy.deepcopy(model), parts)
    outputs = answers(model, torch.zeros(1, *data.shape), len(data.classes)).shape[1]
    # With another number of classes the run is about to be refused, and nothing could score.
    if not data.self_normalised or max(2, outputs) != len(data.classes):
        return model, data
    found, note = _likeliest_pixels(model, data)
    note += "" if found else " The dataset's own mean and deviation are used."
    warnings.warn(note, PruneryWarning, 1)
    return model, replace(data, preprocess=found or data.preprocess, notes=(*data.notes, note))


def make_trainable(model: torch.nn.Module, data: Data) -> None:
    """Calibrate the BatchNorm of any imported model inside this one."""
    with torch.random.fork_rng(devices=[]):
        images = batches(data.train.divide(_CALIBRATION_IMAGES)[0], data.shape, data.preprocess)
        restore_batch_norm(model, map(torch.from_numpy, images))


def write_as_model_file(settings: RunSettings, dataset: str | None, out: Path) -> bool:
    """`settings.arch` is the ONNX file. Returns whether its preprocessing is known."""
    file = read_onnx(settings.arch)
    preprocess = _stated(settings, file.preprocess)
    if dataset and not (preprocess and file.size(settings.image_size)):
        sparing = replace(settings, memory_limit=0)
        model, data = _with_data(sparing, None, {"train": dataset})
        if data.self_normalised:
            preprocess, note = _likeliest_pixels(model, data)
            if not preprocess:
                raise PruneryError(note)
            warnings.warn(note, PruneryWarning, 1)
    else:
        model = import_onnx(file, settings.image_size)
        _set_colours(model, settings.pixels)
    classes = settings.classes or file.classes
    save(model, torch.zeros(1, *model.interface.shape), out, classes, preprocess)
    return preprocess is not None


def _with_data(
    settings: RunSettings, model: OnnxModel | None, parts: dict[str, Any]
) -> tuple[OnnxModel, Data]:
    if model is None:
        file = read_onnx(settings.arch)
        channels, size = file.image.channels, file.size(settings.image_size)
        recorded, classes = file.preprocess, file.classes
        # What cannot be imported is refused before any images are read, if the size allows.
        model = import_onnx(file, size) if size else None
    else:
        own = model.interface
        channels, size, recorded, classes = own.shape[0], own.shape[1:], own.preprocess, own.classes
    stated = _stated(settings, None)
    scaling = {"mean": stated.mean, "std": stated.std, "pixels": None} if stated else {}
    facts: dict[str, Any] = {"image_size": size, "classes": settings.classes or classes, **scaling}
    data = load_data(replace(settings, **facts), parts, channels, None, recorded=recorded)
    if data.self_normalised and data.unlabelled:
        raise PruneryError(
            f"{settings.model_name} does not say how its pixels are scaled, and images without "
            f"labels cannot show it. Give {_FLAGS}."
        )
    model = model or import_onnx(file, data.shape[1:])
    _set_colours(model, settings.pixels)
    return model, data


def _stated(settings: RunSettings, recorded: Preprocess | None) -> Preprocess | None:
    if settings.pixels:
        mean, std = PIXELS[settings.pixels].mean, PIXELS[settings.pixels].std
    elif settings.mean and settings.std:
        mean, std = settings.mean, settings.std
    else:
        return recorded
    return replace(recorded or Preprocess(), mean=mean, std=std)


def _set_colours(model: OnnxModel, pixels: str | None) -> None:
    if pixels:
        model.feed_blue_first(pixels == "caffe")


def _likeliest_pixels(model: OnnxModel, data: Data) -> tuple[Preprocess | None, str]:
    """The usual scaling that scores best (None at chance), and what to tell the user."""
    own, colours = data.preprocess, data.shape[0]
    scalings = {
        name: replace(own, mean=each.mean, std=each.std)
        for name, each in PIXELS.items()
        if len(each.mean) in (1, colours)
    }
    spelt = [" ".join(map(str, each)) for each in (own.mean, own.std)]
    flags = {name: f"--pixels {name}" for name in scalings}
    flags["own"], scalings["own"] = f"--mean {spelt[0]} --std {spelt[1]}", own
    sample, scores, guessing = data.train.divide(_TRIAL_IMAGES)[0], {}, {}
    classifier, labels = Classifier(model, len(data.classes)), sample.labels
    classifier.keeps_ending = False
    for name, scaling in scalings.items():
        _set_colours(model, name)
        images = map(torch.from_numpy, batches(sample, data.shape, scaling))
        logits = torch.cat([answers(classifier, each) for each in images]).nan_to_num()
        if logits.shape[1] <= labels.max():
            raise PruneryError(
                f"{model.interface.path} gives {logits.shape[1]} outputs for an image, but the "
                f"dataset has {len(data.classes)} classes."
            )
        found = logits.argmax(1).numpy()
        loss = float(torch.nn.functional.cross_entropy(logits, labels))
        scores[name] = percent_right(labels.numpy(), found), -loss
        guessing[name] = at_chance(labels.numpy(), found)
    best, second, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    lack = f"{model.interface.path} does not say how its pixels are scaled"
    _set_colours(model, "own" if guessing[best] else best)
    if guessing[best]:
        return None, (
            f"{lack}, and under every usual scaling it is no better than chance on this dataset. "
            f"Give {_FLAGS}, and check the order of its classes (--classes)."
        )
    return scalings[best], (
        f"{lack}, so {flags[best]} is assumed: it scores {scores[best][0]:.0f}% on {len(sample)} "
        f"training images, and the next best, {flags[second]}, {scores[second][0]:.0f}%. If it was "
        "trained otherwise, its accuracy is understated: give --pixels, or --mean and --std."
    )
