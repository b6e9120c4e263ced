"""An ONNX file as a run's model or as a model file, with the preprocessing that it lacks."""

import copy
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunery.commands.inputs.images import Given, load_data
from prunery.commands.inputs.likelier_order import beats
from prunery.commands.modules import save
from prunery.compress.confidence.carrying import carrying
from prunery.compress.labelled import batches
from prunery.data.dataset import Data
from prunery.importers.models.answers import answers
from prunery.importers.models.outputs import Classifier
from prunery.importers.onnx.batch_norm import restore_batch_norm
from prunery.importers.onnx.importer import import_onnx
from prunery.importers.onnx.module import OnnxModel
from prunery.importers.onnx.reading import read_onnx
from prunery.runs.settings.run import RunSettings
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.images.preprocess import PIXELS, Preprocess

_TRIAL_IMAGES, _CALIBRATION_IMAGES = 256, 256
# Where the best of the usual scalings scores less, the true one may be none of them.
_SURE = 0.8
_FLAGS = f"--pixels ({', '.join(PIXELS)}) or --mean and --std"


def onnx_start(settings: RunSettings, given: Given) -> tuple[OnnxModel, Data]:
    """The model, from `--arch` unless it is given, and the images as it takes them."""
    model, data = _with_data(settings, given)
    outputs = answers(model, torch.zeros(1, *data.shape), len(data.classes)).shape[1]
    # With another number of classes the run is about to be refused, and nothing could score.
    if not data.self_normalised or max(2, outputs) != len(data.classes):
        return model, data
    found, note = _infer_pixels(model, data)
    return model, replace(data, preprocess=found, notes=(*data.notes, note))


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
        model, data = _with_data(sparing, Given(data={"train": dataset}))
        if data.self_normalised:
            preprocess, _ = _infer_pixels(model, data)
    else:
        model = import_onnx(file, settings.image_size)
        _set_colours(model, settings.pixels)
    classes = settings.classes or file.classes
    example = torch.zeros(1, *model.interface.shape)
    save(carrying(model, file.confidence), example, out, classes, preprocess)
    return preprocess is not None


def _with_data(settings: RunSettings, given: Given) -> tuple[OnnxModel, Data]:
    model = copy.deepcopy(given.model) if isinstance(given.model, OnnxModel) else None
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
    data = load_data(replace(settings, **facts), given, channels, None, recorded=recorded)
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
    if pixels or model.interface.blue_first:
        model.feed_blue_first(pixels == "caffe" or model.interface.blue_first)


def _infer_pixels(model: OnnxModel, data: Data) -> tuple[Preprocess, str]:
    """The scaling that scores well and beats every other beyond luck, and a note of that."""
    own, colours = data.preprocess, data.shape[0]
    mean, std = (" ".join(map(str, each)) for each in (own.mean, own.std))
    scalings: dict[str, tuple[str, Preprocess]] = {
        f"--pixels {name}": (name, replace(own, mean=each.mean, std=each.std))
        for name, each in PIXELS.items()
        if len(each.mean) in (1, colours)
    } | {f"--mean {mean} --std {std}": ("own", own)}
    sample = data.train.divide(_TRIAL_IMAGES)[0]
    labels, classifier = sample.labels.numpy(), Classifier(model, len(data.classes))

    def rightly_answered(pixels: str, scaling: Preprocess, step: int = 1) -> np.ndarray:
        _set_colours(model, pixels)
        images = (each[:, ::step].copy() for each in batches(sample, data.shape, scaling))
        scores = torch.cat([answers(classifier, torch.from_numpy(each)) for each in images])
        if scores.shape[1] <= labels.max():
            raise PruneryError(
                f"{model.interface.path} gives {scores.shape[1]} outputs for an image, but the "
                f"dataset has {len(data.classes)} classes."
            )
        return scores.nan_to_num().argmax(1).numpy() == labels

    right = {flags: rightly_answered(*each) for flags, each in scalings.items()}
    best, *others = sorted(right, key=lambda flags: -right[flags].sum())
    listed = ", ".join(f"{flags} {right[flags].mean():.0%}" for flags in (best, *others))
    finding = (
        f"{model.interface.path} does not say how its pixels are scaled. On {len(sample)} training "
        f"images it scores: {listed}."
    )
    if right[best].mean() < _SURE or not all(beats(right[best], right[each]) for each in others):
        raise PruneryError(
            f"{finding} That proves none of them. Give {_FLAGS}, as it was trained. If all are "
            "low, check the order of its classes too (--classes)."
        )
    if colours == 3 and beats(rightly_answered(*scalings[best], step=-1), right[best]):
        raise PruneryError(
            f"{finding} It scores more with red and blue exchanged. Give {_FLAGS}; if it takes "
            "blue first, set Image.BitmapPixelFormat to Bgr8 in its metadata."
        )
    _set_colours(model, scalings[best][0])
    note = f"{finding} So {best} is assumed."
    warnings.warn(note, PruneryWarning, 1)
    return scalings[best][1], note
