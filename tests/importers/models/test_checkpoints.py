"""Checkpoints as people save them."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn.utils import parametrizations, prune

import prunery
from prunery.commands.inputs.gather import Given, gather_inputs
from prunery.importers.models import inception
from prunery.importers.models.build import (
    library_normalisation,
    load_backbone,
    module_normalisation,
)
from prunery.importers.models.weights import load_state, read_state, restore_state, state_copy
from prunery.train.recipes.registry import settings_for
from prunery_runtime.images.decode import decode
from tests.helpers import lived_in, relative_error
from tests.nets import tiny

IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def loads_as(source, saved, tolerance=1e-5, **options):
    torch.save(saved, "c.pth", **options)
    model = tiny().eval()
    load_state(model, read_state("c.pth"), "c.pth")
    return relative_error(model(IMAGES), source(IMAGES)) < tolerance


def renamed(state, old, new):
    return {name.replace(old, new, 1): value for name, value in state.items()}


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
@pytest.mark.parametrize(
    ("extra", "named"),
    [(MakesAFolder(), "mkdir"), (argparse.Namespace(), "Namespace"), (np.ones(2), "numpy")],
)
def test_only_what_torchs_safe_loader_takes_is_read(options, extra, named):
    source = lived_in(tiny(), IMAGES)
    saved = {"weights": source.state_dict(), "epoch": 3, "names": ["a"]}
    assert loads_as(source, saved, **options)
    with pytest.raises(prunery.PruneryError, match=rf"{named}.*model\.state_dict\(\)") as refusal:
        loads_as(source, saved | {"extra": extra}, **options)
    assert "weights_only" not in str(refusal.value) and not Path("ran").exists()


def test_a_picture_that_is_a_program_is_not_run():
    Image.new("RGB", (4, 4)).save("a.jpg", "EPS")
    with pytest.raises(prunery.PruneryError, match="EPS, which may hold code"):
        decode("a.jpg")


@pytest.mark.parametrize(
    "change",
    [
        lambda s: renamed(s, "layers.0.", "layers.0._orig_mod.module."),
        lambda s: s | {"total_ops": torch.ones(1), "0.0.total_params": torch.ones(1)},
        lambda s: s | {"aux1.fc.weight": torch.ones(1)},
        lambda s: {name: value.half() for name, value in s.items()},
        lambda s: {"net": {f"module.{name}": value for name, value in s.items()}, "acc": 1},
    ],
)
def test_keys_that_other_tools_leave(change):
    source = lived_in(tiny(), IMAGES)
    assert loads_as(source, change(source.state_dict()), 1e-2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        nn.utils.spectral_norm,
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_are_kept_in_parts(wrap):
    source = tiny()
    wrap(source[0][0])
    assert loads_as(lived_in(source, IMAGES), source.state_dict())


def test_a_renamed_layer_is_loaded_and_named(capsys):
    source = lived_in(tiny(), IMAGES)
    assert loads_as(source, renamed(source.state_dict(), "3.2.", "linear."))
    assert "linear is taken for 3.2" in capsys.readouterr().err


def test_another_copy_of_the_model_is_mentioned(capsys):
    source, twin = lived_in(tiny(), IMAGES), tiny().state_dict()
    state = source.state_dict()
    inside = {f"model.{name}": value for name, value in state.items()}
    with pytest.warns(prunery.PruneryWarning, match="model_ema"):
        assert loads_as(source, {"model": state, "model_ema": twin})
    assert loads_as(source, inside | {f"ema.module.{name}": value for name, value in twin.items()})
    assert "not from ema" in capsys.readouterr().err


def test_layers_around_the_model_are_passed_over_only_for_a_backbone():
    source, model = tiny(), tiny(5)
    state = {f"model.{name}": value for name, value in source.state_dict().items()}
    state["normalise.mean"] = torch.ones(3)
    with pytest.raises(prunery.PruneryError, match=r"normalise\.mean.*--mean"):
        loads_as(source, state)
    load_backbone(model, state)
    assert torch.equal(model[0][0].weight, source[0][0].weight)


def test_a_layer_in_another_place_is_not_matched_by_its_shape():
    source = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 4))
    with pytest.raises(prunery.PruneryError, match=r"missing: 1\.weight.*unexpected: 2\.weight"):
        load_state(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)), source.state_dict(), "it")


def test_a_normalisation_beside_the_weights_is_used_or_asked_for(npz):
    def used(beside, **flags):
        torch.save({"state_dict": tiny().state_dict()} | beside, "c.pth")
        given = {"arch": "tests.nets:tiny", "dataset": str(npz), "weights": "c.pth", "seed": 1}
        return gather_inputs(settings_for("train", given | flags), Given()).data.preprocess

    assert used({"mean": [0.1, 0.2, 0.3], "std": torch.ones(3)}).mean == (0.1, 0.2, 0.3)
    for unclear in ({"mean": [0.5]}, {"mean": [120], "std": [60]}, {"mean": 0.9, "std": 0.1}):
        with pytest.raises(prunery.PruneryError, match="--mean and --std"):
            used(unclear)
    assert used({"mean": [120]}, mean=[0.4], std=[0.2]).mean == (0.4,)


def test_mnasnet_takes_a_state_that_has_lost_its_metadata():
    source, model = (torchvision.models.mnasnet0_5(num_classes=2) for _ in range(2))
    restore_state(model, state_copy(source))
    assert torch.equal(model.layers[0].weight, source.layers[0].weight)


@pytest.mark.parametrize("on", [False, True])
@torch.no_grad()
def test_transform_input_is_read_from_the_statistics(on):
    with torch.device("meta"):
        model = torchvision.models.googlenet(init_weights=False, transform_input=on)
    model.conv1 = type(model.conv1)(3, 16, kernel_size=3)
    torch.optim.swa_utils.update_bn([model._transform_input(IMAGES)], model.conv1)
    model.transform_input = not on
    inception.infer_transform_input(model, torch.randn(4, 3, 8, 8))
    assert model.transform_input == on
    with pytest.raises(prunery.PruneryError, match="do not show whether"):
        inception.infer_transform_input(model, IMAGES * (1.5 if not on else 1 / 1.5))


def test_each_torchvision_model_gets_its_own_normalisation():
    for name in torchvision.models.list_models(torchvision.models):
        published = next(iter(torchvision.models.get_model_weights(name))).transforms()
        assert library_normalisation(f"torchvision:{name}").mean == tuple(published.mean)
    with torch.device("meta"):
        assert module_normalisation(torchvision.models.efficientnet_v2_l()).std == (0.5,) * 3
