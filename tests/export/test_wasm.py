import itertools
import json

import numpy as np
import PIL
import pytest
from torch import nn

import prunery
from prunery.export.portable import wasm_export
from prunery_runtime.images.preprocess import RESAMPLINGS, Preprocess
from tests.export.building import check_wasm, run_js, write_wasm
from tests.export.cases import classifier_file, every_packing_file, random_file, transformer_file
from tests.runtime.engine.cases import depthwise_file

pytestmark = pytest.mark.filterwarnings("ignore:Using padding")
AS_PICTURE = "const picture = (each) => ({ ...each, data: Uint8Array.from(each.data) });"


def as_json(pixels):
    return {"data": pixels.ravel().tolist(), "height": len(pixels), "width": pixels.shape[1]}


@pytest.mark.parametrize("case", [transformer_file, every_packing_file, 15, 16])
def test_node_gives_the_engines_logits(case):
    check_wasm(*(case() if callable(case) else random_file(case)))


@pytest.mark.parametrize("ending", [(5,), (1,), (1, nn.Sigmoid())], ids=str)
def test_predict_is_the_engines_and_refuses_what_is_no_picture(ending):
    write_wasm(classifier_file(*ending))
    pictures = np.random.default_rng(0).integers(0, 256, (9, 7, 6, 3), np.uint8)
    script = """const model = await load(String(new URL("web/model.wasm", import.meta.url)));
    const refusal = (call, value) => { try { call(value); } catch (e) { return e.message; } };
    const wrong = [null, "a.jpg", { data: new Uint8Array(7), width: 2, height: 2 }];
    return [given.map(picture).map(model.predict), refusal(model.run, [1]),
        refusal(model.run, new Uint8Array(model.inputShape.reduce((a, b) => a * b))),
        ...wrong.map((each) => refusal(model.predict, each))];"""
    found, *refusals = run_js(AS_PICTURE + script, list(map(as_json, pictures)))
    for answer, expected in zip(found, prunery.Engine("m", 1).predict(pictures), strict=True):
        assert answer == pytest.approx(vars(expected), abs=1e-5)
    assert all("picture" in each for each in refusals)


def test_pictures_are_fitted_as_pillow_fits_them(monkeypatch):
    """Before Pillow 13 to within rounding, since it chose otherwise which axis to resize first.

    One compiled model serves every case, since the facts are a section of their own.
    """
    section, random, cases, expected = wasm_export.custom_section, np.random.default_rng(0), [], []
    monkeypatch.setattr(
        wasm_export, "custom_section", lambda name, data: section(name, data) * (name != "facts")
    )
    write_wasm(classifier_file(2))
    resizes = (None, (7,), (3,), (9, 11))
    for resample, resize, depth in itertools.product((None, *RESAMPLINGS), resizes, (1, 3, 4)):
        shape = [(3, 4, 6), (1, 6, 4), (3, 3, 3)][random.integers(3)]
        preprocess = Preprocess(random.random(shape[0]), (0.25,), resize, resample)
        pixels = random.integers(60, 196, (*random.integers(2, 40, 2), depth), np.uint8)
        facts = {"inputShape": shape, "outputShape": (2, 1, 1), "preprocess": preprocess.as_dict()}
        cases.append(
            as_json(pixels) | {"facts": list(section("facts", json.dumps(facts).encode()))}
        )
        expected.append(preprocess.normalise(preprocess.fit(pixels, shape)).ravel())
    script = """const wasm = fs.readFileSync("web/model.wasm");
    return Promise.all(given.map(async (each) => {
        const model = await load(Buffer.concat([wasm, Buffer.from(each.facts)]));
        return Array.from(model.prepare(picture(each)));
    }));"""
    found = run_js(AS_PICTURE + script, cases)
    levels = np.abs(np.concatenate(found) - np.concatenate(expected)) * 0.25 * 255
    assert levels.max() < 2.01 and (levels == 0).mean() > 0.9
    assert not levels.any() or int(PIL.__version__.split(".")[0]) < 13


def test_a_depthwise_net_gives_the_engines_logits():
    check_wasm(*depthwise_file(1))
