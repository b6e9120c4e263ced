"""What each recipe hands to the loop, with nothing trained."""

import pytest
import torch

from prunery.data.dataset import prepare
from prunery.data.opening import open_source
from prunery.importers.models.surgery import Backbone
from prunery.runs.settings.run import Start
from prunery.train.feed import Feed
from prunery.train.hardware import Hardware
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.registry import RECIPES, settings_for
from tests.helpers import resolved
from tests.nets import tiny


@pytest.fixture
def context(npz):
    data = prepare(open_source(npz, None, None))
    feed = Feed(data, Hardware(torch.device("cpu")), 16, False, torch.contiguous_format)
    return Context(tiny(), feed, tiny().eval(), tiny().eval())


@pytest.mark.parametrize("recipe", RECIPES["prune"])
def test_cutout_reaches_every_phase(recipe, context):
    cutout = {"regularize": "cutout", "n_holes_cutout": 3, "length_cutout": 5}
    phases = resolved("prune", {"recipe": recipe, "pretrained": True} | cutout).phases(context)
    assert {(p.augmentation.cutout_holes, p.augmentation.cutout_length) for p in phases} == {(3, 5)}


@pytest.mark.parametrize("recipe", ["straight-through", "filters", "iterative"])
def test_mixup_and_distillation_reach_every_phase(recipe, context):
    given = {"recipe": recipe, "regularize": "mixup", "alpha_mixup": 0.25, "distill": 0.75}
    objectives = [phase.objective() for phase in resolved("prune", given).phases(context)]
    found = {(o.mixes, float(o.concentration), o.loss_weights["distillation"]) for o in objectives}
    assert found == {(True, 0.25, 0.75)}


def test_each_of_bacps_anchors_is_the_network_that_it_is_named_for(context):
    settings = resolved("prune", {"recipe": "bacp", "pretrained": True})
    anchors, images = settings.phases(context)[0].objective().anchors, torch.randn(2, 3, 8, 8)
    for name, network in (("pretrained", context.pretrained), ("finetuned", context.dense)):
        torch.testing.assert_close(anchors[name](images), Backbone(network)(images))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_default_rate_rises_with_the_sparsity_and_a_given_one_stays(optimizer):
    def settings(**more):
        return resolved("prune", {"optimizer": optimizer, "epochs": 4} | more)

    rates = [settings(sparsity=each).lr for each in (0.1, 0.4, 0.6, 0.9, 0.999)]
    assert rates == sorted(rates) and rates[-1] > 5 * rates[0]
    aimed = settings(goal="speed")
    assert aimed.rate(0.1, 0.5) == pytest.approx(aimed.rate(0.1) / 2)
    assert settings(goal="speed", lr=0.003).rate(0.1, 0.5) == 0.003


@pytest.mark.parametrize(
    ("recipe", "papers"), [("iterative", 0.01), ("ce-only", 0.1), ("bacp", 0.1)]
)
def test_the_papers_rates_follow_the_batch_size(recipe, papers):
    def rates(**given):
        settings = resolved("prune", {"recipe": recipe, "pretrained": True} | given)
        return settings.lr, settings.dense_lr

    assert rates() == rates(batch_size=512) == (papers, 0.01)
    assert rates(batch_size=32) == (papers / 16, 0.01 / 16)
    assert rates(batch_size=32, lr=0.3, dense_lr=0.2) == (0.3, 0.2)


def test_the_papers_rates_follow_a_batch_that_few_images_cut_short():
    request = settings_for("prune", {"recipe": "ce-only"})
    assert request.resolve(Start(train_images=128)).lr == 0.1 / 4
