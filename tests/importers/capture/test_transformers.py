import io
from collections import Counter
from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers as hf
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import prunery
from prunery.compress.peers import onnx_runtime
from prunery.compress.quantization.int8 import static_int8
from prunery.export.to_onnx import to_onnx
from prunery.export.to_torch import exported_program, to_torch
from prunery.importers.capture.capture import capture
from prunery.importers.models.answers import answers
from prunery.importers.models.build import build_model
from prunery.pruning.criteria import Wanda
from prunery.pruning.scope import prunable_weights
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model
from prunery_runtime.graph.shrink import shrink
from tests.export.building import check_c, check_wasm
from tests.helpers import relative_error
from tests.nets import Apply, conv_bn
from tests.runtime.engine.cases import saved_as_int16

IMAGES = torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))
TIMM = {"img_size": 12, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 4}
HF = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "patch_size": 4}
vit = partial(VisionTransformer, **TIMM, num_classes=3)


def written_out(model):
    for block in model.blocks:
        block.attn.fused_attn = False
    return model


def over_tokens(function, *layers):
    tokens = Apply(lambda x, *rest: function(x.flatten(2).mT, *rest).mean(1), *layers)
    return nn.Sequential(conv_bn(3, 8, stride=3), tokens, nn.Linear(8, 3))


def by_einsum(x, layer):
    shares = (torch.einsum("bid,bjd->bij", layer(x), x) / 3).softmax(-1)
    return torch.einsum("bij,bjd->bid", shares, x)


def on_patches(cut, features=48):
    """As tutorials and vit-pytorch have it: the patches are cut first, and embedded after."""
    embed = nn.Sequential(Apply(cut), nn.LayerNorm(features), nn.Linear(features, 8))
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(embed, layer, Apply(lambda x: x.mean(1)), nn.Linear(8, 3))


MODELS = {
    "patches by reshape": lambda: on_patches(
        lambda x: x.view(-1, 3, 3, 4, 3, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 9, 48)
    ),
    "padded patches by unfold": lambda: on_patches(
        lambda x: nn.functional.unfold(x, 4, padding=1, stride=3).mT
    ),
    "grey patches": lambda: on_patches(
        lambda x: x[:, 0].unfold(1, 3, 3).unfold(2, 4, 4).reshape(-1, 12, 12), 12
    ),
    "class token": vit,
    "written out": lambda: written_out(vit()),
    "registers, layer scale, qk-norm, mean": lambda: vit(
        reg_tokens=2, init_values=0.1, qk_norm=True, no_embed_class=True, global_pool="avg"
    ),
    "attention pooling": lambda: vit(class_token=False, global_pool="map"),
    "distilled": lambda: VisionTransformerDistilled(**TIMM, num_classes=3),
    "torchvision": lambda: torchvision.models.VisionTransformer(12, 4, 1, 4, 16, 32, num_classes=3),
    "hf eager": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**HF, image_size=12, intermediate_size=32, attn_implementation="eager")
    ),
    "hf interpolating": lambda: hf.Dinov2WithRegistersForImageClassification(
        hf.Dinov2WithRegistersConfig(**HF, image_size=20, attn_implementation="sdpa")
    ),
    "hf distilled": lambda: hf.DeiTForImageClassificationWithTeacher(
        hf.DeiTConfig(**HF, image_size=12, intermediate_size=32)
    ),
    "encoder layer": lambda: over_tokens(
        lambda x, layer: layer(x), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    ),
    "with its weights returned": lambda: over_tokens(
        lambda x, layer: layer(x, x, x)[0], nn.MultiheadAttention(8, 2, batch_first=True)
    ),
    "einsum": lambda: over_tokens(by_einsum, nn.Linear(8, 8)),
}


@torch.no_grad()
def made(name):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    return model


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_pruned_transformer_answers_alike_in_every_back_end(name, tmp_path):
    model = prunery.prune_weights(made(name), 0.4, floor=0)
    expected, graph = answers(model, IMAGES), shrink(capture(model, IMAGES))
    assert relative_error(expected.roll(1, 0), expected) > 1e-3
    assert "attention" in {node.op for node in graph.nodes}
    write_model(ModelFile(graph), tmp_path / "m")
    file = read_model(tmp_path / "m")
    assert relative_error(to_torch(file.graph)(IMAGES), expected) < 1e-5
    assert relative_error(onnx_runtime(to_onnx(file))(IMAGES.numpy()), expected) < 1e-5
    assert relative_error(prunery.Engine(tmp_path / "m", 1)(IMAGES.numpy()), expected) < 1e-4


def test_a_transformer_runs_in_int16_in_the_engine_as_c_and_as_wasm(tmp_path):
    model = made("class token")
    logits = prunery.Engine(saved_as_int16(model, IMAGES, tmp_path / "m"), 1)(IMAGES.numpy())
    assert 0 < relative_error(logits, model(IMAGES)) < 0.02
    check_c(tmp_path / "m", IMAGES.numpy(), "cc")
    check_wasm(tmp_path / "m", IMAGES.numpy())


def test_a_transformer_goes_out_as_a_torch_program_for_any_batch():
    model = made("class token")
    content = exported_program(ModelFile(shrink(capture(model, IMAGES))))
    module = torch.export.load(io.BytesIO(content)).module()
    for images in (IMAGES, IMAGES[:1]):
        assert relative_error(module(images), model(images)) < 1e-5


def test_int8_takes_a_transformers_linear_layers_as_matrix_products_and_little_else():
    model = made("class token")
    proto = static_int8(to_onnx(ModelFile(shrink(capture(model, IMAGES)))), [IMAGES.numpy()])
    narrow = {node.output[0] for node in proto.graph.node if node.op_type == "DequantizeLinear"}
    in_int8 = Counter(node.op_type for node in proto.graph.node if narrow >= set(node.input))
    assert (in_int8["Conv"], in_int8["Gemm"], in_int8["Softmax"], in_int8["Add"]) == (1, 9, 0, 0)
    assert 0 < relative_error(onnx_runtime(proto)(IMAGES.numpy()), model(IMAGES)) < 0.05


@pytest.mark.parametrize("name", ["class token", "torchvision", "hf eager"])
@torch.no_grad()
def test_filter_pruning_takes_whole_heads(name, tmp_path):
    model = made(name)
    prunery.prune_filters(model, IMAGES, 0.5)
    graph = shrink(capture(model, IMAGES))
    assert {(n.attrs["heads"], n.shape[0]) for n in graph.nodes if n.op == "attention"} == {(2, 8)}
    assert relative_error(to_torch(graph)(IMAGES), answers(model, IMAGES)) < 1e-5


def test_attention_counts_both_of_its_products():
    linear = 9 * 16 * 48 + 2 * 10 * 16 * 16 * 12 + 16 * 3
    assert prunery.count_macs(vit(), IMAGES) == linear + 2 * 2 * 10 * 10 * 16


@torch.no_grad()
def test_a_packed_projection_is_pruned_counted_and_scored():
    model, name = made("torchvision"), "encoder.layers.encoder_layer_0.self_attention"
    layer = model.get_submodule(name)
    assert prunable_weights(model)[name] is layer.in_proj_weight
    assert name not in prunable_weights(model, ["*.in_proj_weight"])
    assert name in {node.name for node in capture(model, IMAGES).nodes}
    # With every value at 2, that is all that the output projection reads.
    layer.in_proj_weight[32:], layer.in_proj_bias[32:] = 0, 2
    scores = Wanda(model, [IMAGES])(f"{name}.out_proj", layer.out_proj.weight)
    assert relative_error(scores, 2 * layer.out_proj.weight.abs()) < 1e-5


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: timm.models.SwinTransformer(12, 2, 3, 3, "avg", 8, (1,), (2,), None, 3), "Swin"),
        (
            lambda: over_tokens(lambda x: (x @ x.mT + torch.zeros(16, 16)).softmax(-1) @ x),
            "a position bias, as Swin",
        ),
        (
            lambda: over_tokens(lambda x, rnn: rnn(x)[0], nn.GRU(8, 8, batch_first=True)),
            "its layer",
        ),
        (lambda: over_tokens(lambda x: (x @ x.mT).softmax(1) @ x), "plain self-attention"),
        (lambda: over_tokens(lambda x: (x @ x.mT).softmax(2).mT @ x), "plain self-attention"),
        (lambda: over_tokens(lambda x: (x @ x.mT) @ x), r"test_transformers.py, line \d+"),
    ],
)
def test_other_attention_is_refused_by_name(make, words):
    with pytest.raises(prunery.PruneryError, match=words):
        capture(make(), IMAGES)


def test_pretrained_positions_are_interpolated_as_timm_does_it():
    name, size = "test_vit", (48, 80)
    state = timm.create_model(name).state_dict()
    model = build_model(f"timm:{name}", 3, (3, *size), pretrained=state)
    expected = timm.create_model(name)
    expected.load_state_dict(state)
    expected.set_input_size(size)
    assert torch.equal(model.pos_embed, expected.pos_embed)
    assert model(torch.zeros(2, 3, *size)).shape == (2, 3)
