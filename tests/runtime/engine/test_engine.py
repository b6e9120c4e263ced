import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import prunery
from prunery.importers.models.build import build_model
from tests.helpers import lived_in, relative_error
from tests.nets import tiny


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    images = torch.randn(17, 3, 48, 48)
    model = prunery.prune_weights(lived_in(build_model("resnet20", 10, (3, 48, 48)), images), 0.6)
    path = prunery.save(model, images, tmp_path_factory.mktemp("m") / "m.prunery")
    return path, images.numpy(), model(images).detach().numpy()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_batch_on_any_threads(resnet, threads):
    path, images, expected = resnet
    engine = prunery.Engine(path, threads)
    for count in (1, 15, 16, 17):
        assert relative_error(engine(images[:count]), expected[:count]) < 1e-4
    assert engine(images[:0]).shape == (0, 10)
    assert (
        relative_error(engine(np.asfortranarray(images, np.float64)[::-2]), expected[::-2].copy())
        < 1e-4
    )


def test_one_engine_serves_many_python_threads(resnet):
    path, images, expected = resnet
    engine = prunery.Engine(path, 2)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda n: engine(images[n % 17][None])[0], range(102)))
    assert relative_error(np.stack(answers), np.tile(expected, (6, 1))) < 1e-4


def test_a_nan_image_shows_and_does_not_spoil_the_next(resnet):
    path, images, expected = resnet
    logits = prunery.Engine(path, 1)(np.stack([images[0] * np.nan, images[1]]))
    assert np.isnan(logits[0]).all()
    assert relative_error(logits[1], expected[1]) < 1e-4


def test_wrong_input_is_named(resnet):
    engine = prunery.Engine(resnet[0])
    for batch in (resnet[1][0], resnet[1].transpose(0, 2, 3, 1), resnet[1].astype(np.uint8)):
        with pytest.raises(prunery.PruneryError, match=r"\(N, 3, 48, 48\)"):
            engine(batch)
    with pytest.raises(prunery.PruneryError, match="no normalisation"):
        engine.predict([Image.new("RGB", (4, 4))])


def test_predict_gives_torchs_class_and_probability():
    model = tiny().eval()
    prunery.save(
        model, torch.zeros(1, 3, 8, 8), "m", ["a", "b", "c"], {"mean": [0.5] * 3, "std": 0.25}
    )
    (answer,) = prunery.Engine("m").predict(Image.new("RGB", (30, 20), (255, 0, 255)))
    expected = model(torch.tensor([2.0, -2, 2]).view(1, 3, 1, 1).expand(1, 3, 8, 8)).softmax(1)[0]
    assert answer.label == "abc"[expected.argmax()]
    assert answer.probability == pytest.approx(expected.max().item(), abs=1e-5)


def test_serving_imports_only_the_serving_packages(pruned_run):
    script = (
        "import sys, prunery; from PIL import Image;"
        f"engine = prunery.Engine({str(pruned_run)!r});"
        "print(engine.predict(Image.new('RGB', (9, 9), 'red'))[0].label);"
        "assert not {'torch', 'scipy', 'onnx', 'rich', 'yaml', 'filelock'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "red\n"
