import json

import pytest
import timm
import torch
import torchvision
from torch import nn

import prunery
from prunery.importers.models.build import build_model, load_backbone, pretrained_state
from prunery.importers.models.resnet import PaddedShortcut
from prunery.importers.models.weights import load_state, read_state
from tests.helpers import weights_of
from tests.nets import tiny

SHAPE = (3, 32, 32)


@pytest.mark.parametrize(
    ("depth", "parameters"),
    [
        (20, 269_722),
        (32, 464_154),
        (44, 658_586),
        (56, 853_018),
        (110, 1_727_962),
        (1202, 19_421_274),
    ],
)
def test_published_parameter_counts(depth, parameters):
    with torch.device("meta"):
        assert (
            sum(p.numel() for p in build_model(f"resnet{depth}", 10, SHAPE).parameters())
            == parameters
        )


@pytest.mark.parametrize(
    ("depth", "macs"),
    [
        (18, 555_422_720),
        (34, 1_159_402_496),
        (50, 1_297_829_888),
        (101, 2_509_983_744),
        (152, 3_722_137_600),
    ],
)
def test_published_macs(depth, macs):
    assert (
        prunery.count_macs(build_model(f"resnet{depth}", 10, SHAPE), torch.zeros(1, *SHAPE)) == macs
    )


def test_the_flops_table(cli):
    rows = json.loads(cli("flops --arch resnet20 resnet56 --json").out)
    for table, dense, cuts in (
        (rows[:4], 40_550_400, [15.24, 29.31, 42.22]),
        (rows[4:], 125_485_056, [14.74, 28.42, 41.06]),
    ):
        assert [row["rate"] for row in table] == [1.0, 0.9, 0.8, 0.7]
        assert table[0]["paper_macs"] == table[0]["true_macs"] == dense
        assert [round(100 * (1 - row["paper_macs"] / dense), 2) for row in table[1:]] == cuts
        assert round(100 * (1 - table[1]["true_macs"] / dense), 1) == 12.2


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("resnet34", 21_265_088),
        ("resnet50", 23_467_712),
        ("vgg11", 128_796_352),
        ("vgg19", 139_597_504),
        ("mobilenet_v2", 2_202_560),
    ],
)
def test_bacps_prunable_counts(name, count):
    with torch.device("meta"):
        model = build_model(f"torchvision:{name}", 10, SHAPE, small_stem=True)
        assert len(weights_of(model)) == count
    assert next(m for m in model.modules() if isinstance(m, nn.Conv2d)).stride == (1, 1)


@pytest.mark.parametrize("arch", ["resnet18", "resnet50", "timm:resnet18"])
@torch.no_grad()
def test_imagenet_weights_give_torchvisions_features(arch):
    reference = torchvision.models.get_model(arch.removeprefix("timm:")).eval()
    model = build_model(arch, 10, SHAPE, pretrained=reference.state_dict()).eval()
    assert model.fc.out_features == 10
    model.fc = reference.fc
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(model(images), reference(images))


@pytest.mark.parametrize("name", ["repvit_m0_9", "levit_128s", "deit_tiny_distilled_patch16_224"])
def test_both_classifiers_of_a_distilled_net_are_new(name):
    published, model = timm.create_model(name), timm.create_model(name, num_classes=5)
    state = published.state_dict()
    load_backbone(model, state)
    differing = {n for n, v in model.state_dict().items() if not torch.equal(v, state[n])}
    assert {n.rpartition(".")[0] for n in differing} == set(published.pretrained_cfg["classifier"])


@pytest.mark.parametrize("size", [(32, 32), (16, 64), (20, 52), (47, 17)])
@pytest.mark.parametrize(
    "tokens", [{}, {"no_embed_class": True}, {"reg_tokens": 4}, {"class_token": False}]
)
def test_positions_are_fitted_as_timm_fits_them(size, tokens):
    options = {"patch_size": 8, "embed_dim": 8, "depth": 1, "num_heads": 2, "global_pool": "avg"}
    published, ours = (
        timm.models.VisionTransformer(each, **options, **tokens) for each in (32, size)
    )
    load_backbone(ours, published.state_dict(), (3, *size))
    others = 0 if published.no_embed_class else published.num_prefix_tokens
    grid = list(ours.patch_embed.grid_size)
    expected = timm.layers.resample_abs_pos_embed(published.pos_embed, grid, [4, 4], others)
    torch.testing.assert_close(ours.pos_embed, expected)


@pytest.mark.parametrize(
    ("name", "weights"),
    [("resnet50", "IMAGENET1K_V1"), ("regnet_y_128gf", "IMAGENET1K_SWAG_E2E_V1")],
)
def test_torchvision_is_asked_for_weights_that_it_has(name, weights, monkeypatch):
    asked = []
    monkeypatch.setattr(
        torchvision.models, "get_model", lambda _, weights: asked.append(weights.name) or tiny()
    )
    pretrained_state(f"torchvision:{name}", None)
    assert asked == [weights]


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "model._orig_mod."])
def test_state_dicts_as_lightning_and_ddp_save_them(prefix):
    source, model = tiny(), tiny()
    state = {prefix + name: value for name, value in source.state_dict().items()}
    torch.save(
        {"state_dict": state | {"loss.weight": torch.ones(3)}, "epoch": 3} if prefix else state,
        "w.ckpt",
    )
    load_state(model, read_state("w.ckpt"), "w.ckpt")
    assert torch.equal(weights_of(model), weights_of(source))


def test_weights_that_do_not_match_are_named():
    state = tiny(5).state_dict() | {"extra": torch.ones(1)}
    del state["0.1.bias"]
    with pytest.raises(
        prunery.PruneryError, match=r"missing: 0.1.bias; unexpected: extra; .*3.2.weight"
    ):
        load_state(tiny(), state, "here")


def test_a_pickled_model_is_refused():
    torch.save(nn.Linear(2, 2), "whole.pt")
    with pytest.raises(prunery.PruneryError, match="no pickled code"):
        read_state("whole.pt")


def test_the_padded_shortcut_is_the_same_in_training_and_in_evaluation():
    shortcut, images = PaddedShortcut(4), torch.randn(2, 3, 5, 6)
    assert torch.equal(shortcut.train()(images), shortcut.eval()(images))
