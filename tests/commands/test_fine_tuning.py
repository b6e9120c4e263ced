"""A start that has learnt something, and the defaults that depend on the model."""

import numpy as np
import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import prunery
from prunery.commands.inputs.gather import Given, gather_inputs
from prunery.commands.inputs.model import has_learnt
from prunery.data.augment import Augmentation, Normalise, make_views
from prunery.importers.models.build import build_model
from prunery.papers.sweeps.plan import plan_runs
from prunery.pruning import GeometricSchedule, StraightThroughPruner
from prunery.train.feed import Feed
from prunery.train.hardware import Hardware
from prunery.train.linear_probe import fit_classifier
from prunery.train.recipes.registry import RECIPES, settings_for
from prunery.train.step import rate_share
from prunery.train.warm_start import adopt_statistics
from prunery_runtime.images.preprocess import Preprocess
from tests.helpers import TINY, lived_in, metrics_of, relative_error, resolved, result_of
from tests.nets import tiny

IMAGES = torch.randn(64, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def transformer(patch=2):
    return VisionTransformer(8, patch, num_classes=3, embed_dim=16, depth=2, num_heads=2)


def depthwise():
    def block(inputs, outputs, side, groups=1):
        conv = nn.Conv2d(inputs, outputs, side, padding="same", groups=groups, bias=False)
        return conv, nn.BatchNorm2d(outputs), nn.Hardswish()

    layers = *block(3, 16, 3), *block(16, 16, 3, 16), *block(16, 64, 1), *block(64, 64, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 3))


def settings_of(model, npz, **asked):
    settings = settings_for("prune", {"dataset": str(npz), "seed": 1} | asked)
    return settings.resolve(gather_inputs(settings, Given(model)).start)


@pytest.mark.parametrize(
    ("patch", "asked", "excluded"),
    [(2, {}, ("patch_embed.proj",)), (2, {"exclude": ["head"]}, ("head",)), (4, {}, ())],
)
def test_a_transformers_small_patch_embedding_is_left_whole(npz, patch, asked, excluded):
    assert settings_of(transformer(patch), npz, **asked).exclude == excluded


@pytest.mark.parametrize("recipe", RECIPES["prune"])
def test_no_recipe_trains_a_transformer_with_sgd(npz, recipe):
    anchors = {"pretrained_loss_weight": 0} if recipe == "bacp" else {}
    settings = settings_of(transformer(), npz, recipe=recipe, dense_epochs=1, **anchors)
    assert settings.optimizer == settings.dense_stage().optimizer == "adamw"
    assert max(settings.lr, settings.dense_stage().lr) <= 2e-3


@pytest.mark.parametrize(("make", "pruned_by"), [(tiny, "sgd"), (depthwise, "adamw")])
def test_a_module_that_has_learnt_is_fine_tuned_and_pruned_as_suits_it(npz, make, pruned_by):
    settings = settings_of(lived_in(make(), IMAGES), npz, dense_epochs=2)
    assert settings.dense_stage().fine_tunes and settings.optimizer == pruned_by
    assert not settings_of(make(), npz, dense_epochs=2).dense_stage().fine_tunes


@pytest.mark.parametrize(
    "arch",
    ["resnet20", "timm:convnext_atto", "timm:mobilenetv3_small_050", "torchvision:squeezenet1_1"],
)
def test_a_new_model_has_learnt_nothing(arch):
    assert not has_learnt(build_model(arch, 3, (3, 64, 64)))


@pytest.mark.parametrize(
    ("given", "optimizer", "rate"),
    [
        ({}, "sgd", 0.1),
        ({"pretrained": True}, "adamw", 3e-4),
        ({"weights": "run"}, "adamw", 3e-4),
        ({"weights": "run", "lr": 1e-3}, "adamw", 1e-3),
        ({"weights": "run", "lr": 0.02}, "sgd", 0.02),
        ({"weights": "run", "optimizer": "sgd"}, "sgd", 0.01),
        ({"weights": "run", "prune": "soft_filter"}, "sgd", 0.1),
    ],
)
def test_the_optimiser_follows_the_start_and_a_given_rate(given, optimizer, rate):
    settings = resolved("train", given)
    assert (settings.optimizer, settings.lr) == (optimizer, rate)


@pytest.mark.parametrize("budget", [{"max_drop": 2}, {"max_class_drop": 5}, {"goal": "speed"}])
def test_an_accuracy_budget_descends_from_a_dense_model_trained_as_long(budget):
    settings = resolved("prune", {"pretrained": True} | budget)
    assert (settings.goal, settings.epochs, settings.dense_epochs) == ("speed", 8, 14)


@torch.no_grad()
def test_adopted_statistics_keep_the_answers_and_make_training_give_them():
    model, others = lived_in(depthwise(), IMAGES), 3 * IMAGES + 1
    expected = model(others)
    assert relative_error(model.train()(others), expected) > 0.1
    expected = model.eval()(others)
    adopt_statistics(model, others.split(16))
    assert relative_error(model(others), expected) < 1e-4
    assert relative_error(model.train()(others), expected) < 1e-3


def test_a_tensors_rate_follows_the_size_of_its_weights():
    weight = torch.full((8, 8), 0.05)
    assert [rate_share(weight * by) for by in (0.5, 1, 8)] == [0.5, 1, 8]
    assert rate_share(weight.triu()) == rate_share(torch.ones(8)) == 1
    assert rate_share(torch.zeros(8, 8)) > 0


def test_ranking_by_layer_cuts_the_first_and_the_depthwise_layer_last():
    model = depthwise()
    for layer in (model[0], model[3]):
        layer.weight.data *= 0.01
    StraightThroughPruner(model, GeometricSchedule(0.7, 1), by_layer=True).after_step()
    kept = [float((model[n].weight != 0).float().mean()) for n in (0, 3, 9)]
    assert min(kept[:2]) > 0.9 and kept[2] < 0.3


def test_photos_are_zoomed_and_get_no_black_border():
    photos = torch.full((16, 3, 64, 96), 255, dtype=torch.uint8)
    as_is = Normalise(Preprocess((0, 0, 0), (1, 1, 1)))
    zoomed, padded = (make_views(photos, Augmentation(True, zooms=z), as_is)[0] for z in (1, 0))
    assert zoomed.shape == photos.shape and zoomed.min() > 0.999 and padded.min() == 0


def test_training_on_from_a_run_keeps_what_it_knows(cli, npz, pruned_run):
    cli(f"train {TINY} --dataset {npz} --weights {pruned_run} --epochs 1 --out on")
    assert metrics_of("on")[0]["val_accuracy"] >= result_of(pruned_run)["val_accuracy"]
    assert result_of("on")["test_accuracy"] >= result_of(pruned_run)["test_accuracy"] - 2


def test_a_new_classifier_starts_as_the_linear_head(npz):
    model = lived_in(depthwise(), IMAGES)
    options = {"batch_size": 16, "seed": 1, "tensorboard": False, "out": "run"}
    prunery.prune(model, npz, dense_epochs=1, epochs=1, sparsity=0.2, **options)
    assert metrics_of("run")[0]["val_accuracy"] > 90


def test_a_dense_model_far_below_the_linear_head_is_not_pruned(npz, tmp_path):
    model = lived_in(depthwise(), IMAGES)
    options = {"batch_size": 16, "seed": 1, "tensorboard": False, "out": "run"}
    slow = {"dense_optimizer": "sgd", "dense_lr": 1e-9, "dense_epochs": 1}
    with pytest.raises(prunery.PruneryError, match=r"linear head .* sgd at a rate of 1e-09"):
        prunery.prune(model, npz, epochs=1, sparsity=0.2, **slow, **options)
    assert {each["stage"] for each in metrics_of("run")} == {"dense"}
    assert not (tmp_path / "run" / "model.prunery").exists()


@pytest.mark.parametrize(("balanced", "least", "most"), [(False, 0.9, 1), (True, 0.5, 0.85)])
def test_the_linear_head_knows_how_common_a_class_is_in_training(balanced, least, most):
    labels = (np.arange(600) % 12 == 0).astype(int)
    pixels = np.random.default_rng(0).integers(0, 200, (600, 8, 8, 3)).astype(np.uint8)
    np.savez(
        "uneven.npz",
        x_train=pixels + 8 * labels.astype(np.uint8)[:, None, None, None],
        y_train=labels,
    )
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    )
    inputs = gather_inputs(settings_for("train", {"dataset": "uneven.npz"}), Given(model))
    feed = Feed(inputs.data, Hardware(torch.device("cpu")), 32, balanced, inputs.layout)
    fit_classifier(inputs.model, feed)
    assert least < (feed.predict(inputs.model, inputs.data.train) == 0).float().mean() <= most


@pytest.mark.parametrize(
    ("make", "recipe", "fine_tunes"),
    [
        (transformer, "straight-through", False),
        (transformer, "iterative", False),
        (lambda: lived_in(depthwise(), IMAGES), "straight-through", True),
    ],
)
def test_a_sweeps_dense_run_suits_its_model_as_a_single_runs_does(npz, make, recipe, fine_tunes):
    asked = {"dataset": str(npz), "seed": 1, "recipe": recipe, "dense_epochs": 2}
    cell = settings_for("prune", asked)
    start = gather_inputs(cell, Given(make())).start
    dense = plan_runs([cell])[0].request.resolve(start)
    assert (dense.optimizer, dense.fine_tunes) == ("adamw", fine_tunes)
    assert dense.as_dict() == cell.resolve(start).dense_stage().as_dict()
