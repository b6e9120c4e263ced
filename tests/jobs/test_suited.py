"""Defaults that depend on the model."""

import pytest
from timm.models.vision_transformer import VisionTransformer

from prunery.jobs.inputs import Given, gather_inputs
from prunery.jobs.suited import suited_to
from prunery.recipes.registry import settings_for


@pytest.mark.parametrize(
    ("patch", "asked", "excluded"),
    [(2, {}, ("patch_embed.proj",)), (2, {"exclude": ["head"]}, ("head",)), (4, {}, ())],
)
def test_a_transformers_small_patch_embedding_is_left_whole(npz, patch, asked, excluded):
    given = Given(VisionTransformer(8, patch, num_classes=3, embed_dim=16, depth=2, num_heads=2))
    settings = settings_for("prune", {"dataset": str(npz), "seed": 1} | asked)
    assert suited_to(settings, gather_inputs(settings, given), given).exclude == excluded
