"""Each operation against ONNX Runtime, on other images and another batch than the import's own."""

import numpy as np
import pytest
import torch

import prunery
from prunery.importers.capture.capture import capture
from prunery.importers.onnx import importer
from prunery.importers.onnx.arithmetic_rules import ARITHMETIC_RULES
from prunery_runtime.errors import UnsupportedModelError
from tests.importers.onnx.files import in_onnx_runtime, write

UNARY = """Relu Sigmoid Tanh Erf Exp Abs Neg Sign Softplus Softsign HardSwish Mish LeakyRelu Elu
Celu Selu HardSigmoid Gelu Identity Dropout GlobalAveragePool GlobalMaxPool Softmax LogSoftmax
Flatten LpNormalization""".split()
BINARY = "Add Sub Mul Div Max Min Sum Mean".split()
ONES, SQUARE = np.ones(4), {"kernel_shape": [3, 3], "strides": [2, 2]}


def resize(scale, **attributes):
    return lambda w, x: w.Resize(x, "", [1.0, 1.0, scale, scale], **attributes)


def norm(op, count, **attributes):
    return lambda w, x: getattr(w, op)(x, w.random(count), w.random(count), **attributes)


CASES = {
    **{op: lambda w, x, op=op: getattr(w, op)(x) for op in UNARY},
    **{
        f"{op} three ways": lambda w, x, op=op: w.Concat(
            getattr(w, op)(x, w.Exp(w.GlobalAveragePool(x))),
            getattr(w, op)(0.5, w.Exp(x)),
            getattr(w, op)(x, 2 + w.random(4, 1, 1)),
            axis=1,
        )
        for op in BINARY
    },
    **{
        op: lambda w, x, op=op: getattr(w, op)(x, [1, -1], keepdims=0)
        for op in ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")
    },
    **{
        op: lambda w, x, op=op: w.Where(getattr(w, op)(x, 0.25), x, w.Cast(w.IsNaN(x), to=1))
        for op in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    },
    **{
        f"Pad {mode}": lambda w, x, mode=mode: w.Pad(x, [2, 1, 0, 3], "", [2, 3], mode=mode)
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    **{
        f"{op} {name}": lambda w, x, op=op, how=how: getattr(w, op)(x, **SQUARE | how)
        for op in ("MaxPool", "AveragePool")
        for name, how in {
            "ceil": {"pads": [1] * 4, "ceil_mode": 1},
            "upper": {"auto_pad": "SAME_UPPER"},
            "lower": {"auto_pad": "SAME_LOWER"},
            "even": {"auto_pad": "SAME_UPPER", "kernel_shape": [2, 2], "strides": [1, 1]},
            "whole": {"kernel_shape": [7, 8]},
        }.items()
    },
    **{
        f"Resize {places} {rounding}": resize(
            1.5, coordinate_transformation_mode=places, nearest_mode=rounding
        )
        for places in ("half_pixel", "asymmetric", "align_corners")
        for rounding in ("floor", "round_prefer_floor", "round_prefer_ceil")
    },
    "Resize linear": resize(2.0, mode="linear"),
    "Resize corners": resize(1.5, mode="linear", coordinate_transformation_mode="align_corners"),
    "padding counted": lambda w, x: w.AveragePool(
        x, **SQUARE, pads=[0, 0, 1, 1], count_include_pad=1
    ),
    **{
        f"{op} with a window in the end padding": lambda w, x, op=op, how=how: getattr(w, op)(
            x, kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 1, 1], ceil_mode=1, **how
        )
        for op, how in (
            ("AveragePool", {"count_include_pad": 1}),
            ("MaxPool", {"storage_order": 1}),
        )
    },
    **{
        f"Resize linear {places} to {size}": lambda w, x, places=places, size=size: w.Resize(
            x, "", "", size, axes=[2, 3], mode="linear", coordinate_transformation_mode=places
        )
        for places in ("pytorch_half_pixel", "half_pixel_symmetric", "asymmetric")
        for size in ([1, 1], [1, 5], [9, 3])
    },
    "Resize to no whole size": resize(1.3, mode="linear", exclude_outside=1, antialias=1),
    "Resize in proportion": lambda w, x: w.Resize(
        x, "", "", [4, 4], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_smaller"
    ),
    "Slice back from before the start": lambda w, x: w.Slice(x, [-100], [-200], [1], [-1]),
    "Slice by the longest step": lambda w, x: w.Slice(x, [1], [5], [2], [2**63 - 1]),
    "Pad that crops": lambda w, x: w.Pad(x, [-2, 1, 3, -1], "", [2, 3], mode="reflect"),
    "Cast with a rounding": lambda w, x: w.Cast(x, to=1, round_mode="up"),
    "no axis to reduce": lambda w, x: w.ReduceSum(x, noop_with_empty_axes=1),
    "Conv": lambda w, x: w.Conv(
        x, w.random(6, 2, 3, 2), w.random(6), group=2, dilations=[2, 1], pads=[1, 0, 2, 1]
    ),
    "Conv lower": lambda w, x: w.Conv(x, w.random(2, 4, 3, 3), auto_pad="SAME_LOWER", **SQUARE),
    "Conv 1-D": lambda w, x: w.Conv(w.Reshape(x, [0, 4, -1]), w.random(2, 4, 3), pads=[1, 0]),
    "Gemm": lambda w, x: w.Gemm(w.Flatten(x), w.random(224, 3), [0.5], alpha=2.0, beta=3.0),
    "Gemm turned": lambda w, x: w.Gemm(
        w.Transpose(w.Flatten(x)), w.random(3, 224), transA=1, transB=1
    ),
    "MatMul": lambda w, x: w.MatMul(w.random(3, 7), w.MatMul(x, w.Transpose(x, perm=[0, 1, 3, 2]))),
    "BatchNorm": lambda w, x: w.BatchNormalization(x, ONES, ONES, w.random(4), ONES, epsilon=0.5),
    "scale and shift": lambda w, x: w.BatchNormalization(
        x, ONES, ONES, 0 * ONES, ONES, epsilon=0.5
    ),
    "LayerNorm": lambda w, x: w.LayerNormalization(x, w.random(7, 8), axis=2, epsilon=0.5),
    "InstanceNorm": norm("InstanceNormalization", 4),
    "GroupNorm": norm("GroupNormalization", 4, num_groups=2),
    "LRN": lambda w, x: w.LRN(x, size=3, alpha=0.5, bias=2.0),
    "PRelu": lambda w, x: w.PRelu(w.PRelu(x, w.random(4, 1, 1)), w.random(8)),
    "Clip": lambda w, x: w.Clip(w.Clip(x, -0.5), "", 0.25),
    "powers": lambda w, x: w.Reciprocal(w.Sqrt(w.Log(w.Add(w.Pow(x, 2.0), 2.0)))),
    "Slice": lambda w, x: w.Slice(x, [1, -2], [2**62, -100], [1, -1], [2, -3]),
    "Gather": lambda w, x: w.Gather(w.Gather(x, [[0, -1], [2, 2]], axis=2), -1, axis=1),
    "Split": lambda w, x: w.Concat(*w.Split(x, axis=2, num_outputs=2, outputs=2)[::-1], axis=2),
    "Expand": lambda w, x: w.Tile(w.Expand(w.Unsqueeze(x, [2]), [3, 1, 1]), [1, 2, 1, 1, 1]),
    "Squeeze": lambda w, x: w.Unsqueeze(w.Squeeze(w.GlobalMaxPool(x)), [0]),
    "blocks": lambda w, x: w.SpaceToDepth(
        w.DepthToSpace(w.Tile(x, [1, 2, 1, 1]), blocksize=2), blocksize=2
    ),
    "CastLike": lambda w, x: w.Add(w.CastLike(x, 1.0), w.CastLike(2, x)),
    "Attention": lambda w, x: w.Attention(x, w.Relu(x), w.Neg(x), scale=0.5),
    "shapes": lambda w, x: w.Reshape(x, w.Concat(w.Shape(x, end=1), [2, -1], axis=0)),
}
OPSETS = {"Attention": 23, "Cast with a rounding": 24}


def assert_agrees(path, shape=(4, 7, 8)):
    images = torch.randn(3, *shape)
    model = prunery.load(path)
    expected = in_onnx_runtime(path, images.numpy())
    np.testing.assert_allclose(model(images).detach(), expected, rtol=1e-4, atol=2e-5)
    return model


@pytest.mark.parametrize("case", CASES)
def test_an_operation_gives_onnx_runtimes_answers(case):
    assert_agrees(write(CASES[case], opset=OPSETS.get(case, 21)))


@pytest.mark.parametrize("opset", [9, 11, 12])
def test_older_opsets_keep_their_own_meanings(opset):
    def body(w, x):
        x = w.Unsqueeze(w.ReduceSum(w.Softmax(x, axis=2), axes=[3], keepdims=0), axes=[1])
        return w.Concat(*w.Split(x, axis=3, split=[2, 5], outputs=2)[::-1], axis=3)

    assert_agrees(write(body, opset=opset))


def _gelu_tanh(w, x):
    inner = w.Mul(w.Add(x, w.Mul(w.Mul(x, w.Mul(x, x)), 0.044715)), np.sqrt(2 / np.pi))
    return w.Mul(0.5, w.Mul(x, w.Add(1.0, w.Tanh(inner))))


def _layer_norm(w, x):
    centred = w.Sub(x, w.ReduceMean(x, axes=[1]))
    return w.Div(centred, w.Sqrt(w.Add(w.ReduceMean(w.Pow(centred, 2.0), axes=[1]), 0.1)))


def _group_norm(w, x):
    rows = w.InstanceNormalization(w.Reshape(x, [0, 2, -1]), np.ones(2), np.zeros(2))
    return w.Reshape(rows, w.Shape(x))


SPELT_OUT = {
    "gelu": lambda w, x: w.Mul(w.Mul(x, 0.5), w.Add(w.Erf(w.Mul(x, 0.5**0.5)), 1.0)),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda w, x: w.Mul(w.Sigmoid(x), x),
    "mish": lambda w, x: w.Mul(x, w.Tanh(w.Softplus(x))),
    "hardswish": lambda w, x: w.Mul(x, w.Div(w.Clip(w.Add(x, 3.0), 0.0, 6.0), 6.0)),
    "layer": _layer_norm,
    "group": _group_norm,
}


@pytest.mark.parametrize("kind", SPELT_OUT)
def test_what_an_exporter_spelt_out_is_one_node_again(kind):
    graph = capture(assert_agrees(write(SPELT_OUT[kind])), torch.zeros(1, 4, 7, 8))
    assert [node.attrs.get("kind") for node in graph.nodes[1:] if node.op != "affine"] == [kind]


def test_a_curve_that_is_only_nearly_a_known_one_stays_as_it_is():
    path = write(lambda w, x: w.Min(w.Mul(w.Sigmoid(x), x), 300.0))
    assert prunery.load(path)(torch.full((1, 4, 7, 8), 500.0)).max() == 300


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda w, x: w.Cos(w.Sin(x, name="/head/wave/Sin")), r"Sin \(at head.wave.Sin\), Cos"),
        (lambda w, x: w.Gelu(x, domain="com.microsoft"), "before ONNX Runtime optimised"),
        (lambda w, x: w.Add(x, w.RandomNormal(shape=[1])), "RandomNormal"),
        (lambda w, x: w.MaxPool(x, **SQUARE, dilations=[2, 2]), r"MaxPool .* dilations=\[2, 2\]"),
        (lambda w, x: w.Cast(w.MaxPool(x, **SQUARE, outputs=2)[1], to=1), "a further output"),
        (
            lambda w, x: w.AveragePool(x, kernel_shape=[10, 1], strides=[2, 2], pads=[0, 0, 2, 0]),
            "AveragePool .* takes values of shape",
        ),
        (resize(2.0, mode="cubic"), "mode='cubic'"),
        (lambda w, x: w.Cast(w.Cast(x, to=6), to=1), "rounds the image's values to int32"),
        (lambda w, x: w.Conv(x, x), "computes its input 'x' from the image"),
        (lambda w, x: w.Dropout(x, 0.5, True), "training mode"),
        (lambda w, x: w.DequantizeLinear(w.QuantizeLinear(x, 0.1), 0.1), "quantised already"),
    ],
)
def test_what_we_lack_is_refused_by_name(body, message):
    with pytest.raises(UnsupportedModelError, match=message):
        prunery.load(write(body))


def test_an_attribute_that_a_rule_forgets_is_refused(monkeypatch):
    monkeypatch.setitem(importer.RULES, "LRN", ARITHMETIC_RULES["Relu"])
    with pytest.raises(UnsupportedModelError, match=r"LRN .* has the attribute size=3"):
        prunery.load(write(lambda w, x: w.LRN(x, size=3)))


def test_a_wrong_rule_is_caught_by_onnx_runtime_and_named(monkeypatch):
    monkeypatch.setitem(importer.RULES, "Tanh", ARITHMETIC_RULES["Sigmoid"])
    with pytest.raises(UnsupportedModelError, match="They differ first at the Tanh at squash"):
        prunery.load(write(lambda w, x: w.Neg(w.Tanh(w.Relu(x), name="squash"))))
