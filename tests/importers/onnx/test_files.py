"""Files as exporters write them."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models import VisionTransformer

import prunery
from prunery.export.to_onnx import to_onnx
from prunery.importers.capture.capture import capture
from prunery.importers.models.surgery import weighted_layers
from prunery.importers.onnx.batch_norm import restore_batch_norm
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.model_file import read_model
from tests.helpers import lived_in
from tests.importers.onnx.files import in_onnx_runtime, keras_style, with_metadata, write

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
NHWC = ("n", 8, 8, 3)


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.BatchNorm2d(8), nn.SiLU())
        self.gate, self.norm, self.fc = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(16), nn.Linear(16, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        y = y.view(y.size(0), 2, 4, 8, 8).transpose(1, 2).reshape(y.size(0), -1, 8, 8)
        x = self.norm(torch.cat([x, y], 1)).relu()
        return self.fc(functional.adaptive_avg_pool2d(x, 1).squeeze(-1).squeeze(-1))


def vit():
    return VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=5)


def exported(make, opset, batch, dynamo=False):
    model = make()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 5
        model(torch.randn(8, 3, 16, 16))
    free = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    example, options = torch.randn(batch or 2, 3, 16, 16), {} if batch else free
    options |= {"dynamo": dynamo, "opset_version": opset, "input_names": ["x"], "verbose": False}
    torch.onnx.export(model.eval(), (example,), "model.onnx", **options)
    return model


WITH_TODAYS_ONNXSCRIPT = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="this torch's exporter fails with today's onnxscript"
)


@pytest.mark.parametrize(
    ("make", "opset", "batch", "dynamo"),
    [
        (Mobile, 11, None, False),
        (Mobile, 13, 1, False),
        (Mobile, 17, 4, False),
        pytest.param(Mobile, 18, None, True, marks=WITH_TODAYS_ONNXSCRIPT),
        (vit, 14, None, False),
        (vit, 17, 2, False),
    ],
)
def test_torchs_exports_come_back_with_their_answers_and_names(make, opset, batch, dynamo):
    model, images = exported(make, opset, batch, dynamo), torch.randn(3, 3, 16, 16)
    imported = prunery.load("model.onnx")
    for each in (imported, prunery.compact(imported, images), pickle.loads(pickle.dumps(imported))):
        torch.testing.assert_close(each(images), model(images), rtol=1e-4, atol=1e-5)
    if make is Mobile:
        assert list(weighted_layers(imported)) == list(weighted_layers(model))
    else:
        assert [node.op for node in capture(imported, images).nodes].count("attention") == 1
    imported.train().to(memory_format=torch.channels_last)(images).square().sum().backward()
    assert all(parameter.grad is not None for parameter in imported.parameters())


def test_a_keras_file_takes_nchw_and_keeps_its_softmax():
    path, images = write(keras_style, NHWC, 13), torch.randn(3, 3, 8, 8)
    model = prunery.load(path)
    expected = in_onnx_runtime(path, images.permute(0, 2, 3, 1).numpy())
    served = prunery.Engine(prunery.save(model, images, "model.prunery"))
    np.testing.assert_allclose(served(images.numpy()), expected, atol=1e-6)
    with pytest.raises(PruneryError, match=r"\[3, 8, 8\], channels first"):
        model(images.permute(0, 2, 3, 1))


def test_a_layer_that_tensorflow_fused_is_named_by_its_kernel():
    name = "model/act/Relu;model/conv2d_2/Conv2D;model/conv2d_1/Conv2D1"
    path = write(lambda w, x: w.Conv(x, w.random(2, 4, 1, 1), name=name))
    assert list(weighted_layers(prunery.load(path))) == ["model.conv2d_1"]


def test_grey_bytes_without_a_channel_axis_are_pixels_up_to_255():
    def body(w, x):
        return w.MatMul(w.Flatten(w.Cast(x, to=1)), w.random(64, 3))

    path, images = (
        write(body, ("n", 8, 8), kind=onnx.TensorProto.UINT8),
        torch.randint(256, (2, 8, 8)),
    )
    model = prunery.load(path)
    pixels = model.interface.preprocess.normalise(images[:, None].byte().numpy())
    expected = in_onnx_runtime(path, images.byte().numpy())
    np.testing.assert_allclose(model(torch.from_numpy(pixels)).detach(), expected, rtol=1e-4)


def test_a_free_size_is_the_users_and_a_fixed_one_is_the_files():
    path = write(lambda w, x: w.Flatten(w.Relu(x)), ("n", 3, "h", "w"))
    assert prunery.load(path, image_size=(5, 6))(torch.ones(2, 3, 5, 6)).shape == (2, 90)
    with pytest.raises(PruneryError, match="takes images of 8x8, not 9x9"):
        prunery.load(write(keras_style, NHWC), image_size=9)
    with pytest.raises(PruneryError, match=r"at 224x224 \(--image-size sets that\)"):
        prunery.load(write(keras_style, ("n", 3, "h", "w")))


@pytest.mark.parametrize(("channels", "order"), [(3, None), (1, None), (3, [0, 3, 1, 2])])
def test_free_channels_are_those_of_the_first_convolution(channels, order):
    def body(w, x):
        x = w.Cast(w.Transpose(x, perm=order) if order else x, to=1)
        return w.Flatten(w.Conv(x, w.random(2, channels, 3, 3)))

    path, images = write(body, ("n", "a", "b", "c")), torch.randn(2, channels, 5, 6)
    expected = in_onnx_runtime(path, (images.permute(0, 2, 3, 1) if order else images).numpy())
    found = prunery.load(path, image_size=(5, 6))(images)
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5)


def test_an_axis_that_is_denoted_as_the_channels_is_them():
    model = onnx.load(write(lambda w, x: w.Flatten(x), ("n", 3, 8, 1)))
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    onnx.save(model, "model.onnx")
    assert prunery.load("model.onnx").interface.shape == (3, 8, 1)


@pytest.mark.parametrize(
    ("name", "black", "white"),
    [
        ("NominalRange_0_255", 0, 255),
        ("normalized_0_1", 0, 1),
        ("Normalized_1_1", -1, 1),
        ("NominalRange_16_235", 16, 235),
    ],
)
def test_the_standard_metadata_gives_the_scaling(name, black, white):
    path = with_metadata(write(keras_style, NHWC), NominalPixelRange=name)
    found = prunery.load(path).interface.preprocess.normalise(np.uint8([[[0, 255]]]))
    np.testing.assert_allclose(found.ravel(), [black, white], atol=1e-4)


def test_metadata_that_we_cannot_follow_is_refused():
    with pytest.raises(PruneryError, match="ColorSpaceGamma is 'Linear'"):
        prunery.load(with_metadata(write(keras_style, NHWC), ColorSpaceGamma="Linear"))


@pytest.mark.parametrize("places", [[0, 225], [[0, 0], [112, 1]]])
@pytest.mark.parametrize("as_constant", [False, True])
def test_sparse_weights_are_filled_in(places, as_constant):
    parts = (np.float32([2, 3]), "w"), (np.array(places), "places")
    arrays = (onnx.numpy_helper.from_array(*each) for each in parts)
    sparse = onnx.helper.make_sparse_tensor(*arrays, [224, 2])

    def body(w, x):
        return w.MatMul(w.Flatten(x), w.Constant(sparse_value=sparse) if as_constant else "w")

    model, images = onnx.load(write(body)), torch.randn(2, 4, 7, 8)
    model.graph.sparse_initializer.extend([] if as_constant else [sparse])
    onnx.save(model, "model.onnx")
    expected = images.flatten(1)[:, [0, 112]] * torch.tensor([2, 3])
    torch.testing.assert_close(prunery.load("model.onnx")(images), expected)


@pytest.mark.parametrize("name", [b"stem/conv", b"stored0", b"Conv0_0"])
def test_names_that_are_not_utf8_do_no_harm(name):
    path = write(lambda w, x: w.Flatten(w.Conv(x, w.random(2, 4, 3, 3), name="stem/conv")))
    Path("odd.onnx").write_bytes(Path(path).read_bytes().replace(name, b"\xe3" + name[1:]))
    images = torch.randn(2, 4, 7, 8)
    assert torch.equal(prunery.load("odd.onnx")(images), prunery.load(path)(images))


def test_a_restored_batch_norm_changes_no_answer_and_travels_in_the_state_dict():
    exported(Mobile, 17, 1)
    model, images = prunery.load("model.onnx"), torch.randn(32, 3, 16, 16)
    with torch.no_grad():
        model.get_parameter("stem.0.weight")[0].zero_()
    expected = model(images)
    restore_batch_norm(model, images.split(20))
    torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-5)
    fresh = prunery.load("model.onnx")
    fresh.load_state_dict(model.state_dict())
    # With the statistics of these very images, training mode gives the same answers too.
    fresh.train().get_submodule("norm").eval()
    torch.testing.assert_close(fresh(images), expected, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        fresh.get_parameter("block.0.weight").mul_(3)
    torch.testing.assert_close(fresh(images), expected, rtol=1e-3, atol=1e-3)


@pytest.fixture
def split_file():
    Path("models").mkdir()
    saving = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 100}
    return write(keras_style, NHWC, path="models/model.onnx", **saving)


def test_external_weights_are_read_from_beside_the_model(split_file):
    images = torch.randn(2, 3, 8, 8)
    assert torch.equal(*(prunery.load(p)(images) for p in (split_file, write(keras_style, NHWC))))
    Path("models/weights.bin").rename("weights.bin")
    with pytest.raises(PruneryError, match=r"'weights\.bin', which must lie beside it"):
        prunery.load(split_file)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_weights_elsewhere_are_refused(split_file, way):
    outside = Path("models/weights.bin").rename("weights.bin").resolve()
    Path("models/link.bin").symlink_to(outside)
    location = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way]
    model = onnx.load(split_file, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    Path(split_file).write_bytes(model.SerializeToString())
    with pytest.raises(PruneryError, match="leads out of the model's folder"):
        prunery.load(split_file)


def test_files_that_hold_no_image_classifier_are_refused_with_the_cause():
    whole = Path(write(keras_style, NHWC)).read_bytes()
    for content, cause in ((whole[:300], "cut short"), (b"", "no graph"), (b"text\n", "not ONNX")):
        Path("bad.onnx").write_bytes(content)
        with pytest.raises(PruneryError, match=cause):
            prunery.load("bad.onnx")
    with pytest.raises(PruneryError, match=r"float32 of \?x784, which is no batch of images"):
        prunery.load(write(lambda w, x: w.Relu(x), ("n", 784)))
    with pytest.raises(PruneryError, match="There is no ONNX file"):
        prunery.load("absent.onnx")


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (vit, (3, 16, 16)),
        (
            lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
            (3, 5, 2),
        ),
    ],
)
def test_our_own_export_is_captured_again(make, shape):
    model, images = lived_in(make(), torch.randn(2, *shape)), torch.randn(3, *shape)
    for head in (each for each in model.modules() if isinstance(each, nn.Linear)):
        nn.init.normal_(head.weight, std=0.3)
    onnx.save(to_onnx(read_model(prunery.save(model, images, "model.prunery"))), "model.onnx")
    again = prunery.compact(prunery.load("model.onnx"), images)
    torch.testing.assert_close(again(images), model(images), rtol=1e-4, atol=1e-5)


def test_an_if_on_a_shape_takes_its_branch():
    def body(w, x):
        def branch(op):
            end = onnx.ValueInfoProto(name=op)
            return onnx.helper.make_graph([onnx.helper.make_node(op, [x], [op])], op, [], [end])

        wide = w.Equal(w.Shape(x, start=3), [8])
        return w.If(wide, then_branch=branch("Relu"), else_branch=branch("Sin"))

    images = torch.randn(2, 4, 7, 8)
    assert torch.equal(prunery.load(write(body))(images), images.relu())


def test_a_float16_file_becomes_float32():
    def body(w, x):
        return w.Cast(w.MatMul(w.Flatten(x), w.random(224, 3).astype(np.float16)), to=1)

    path, images = write(body, kind=onnx.TensorProto.FLOAT16), torch.randn(2, 4, 7, 8)
    expected = in_onnx_runtime(path, images.half().numpy())
    np.testing.assert_allclose(prunery.load(path)(images).detach(), expected, atol=3e-2)
