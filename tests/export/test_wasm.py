import itertools
import json
import warnings
from dataclasses import replace

import numpy as np
import PIL
import pytest
from torch import nn

import prunery
from prunery.export.portable import wasm_export
from prunery_runtime.graph.confidence import Confidence, spreads
from prunery_runtime.graph.model_file import read_model, write_model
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


def test_both_languages_are_sure_of_the_same_pictures_at_the_very_limits():
    """In int16, whose logits have the same bits in both. Each picture in turn sets the limits."""
    random, preprocess = np.random.default_rng(0), Preprocess((0.3, 0.5, 0.6), (0.2, 0.3, 0.004))
    pixels = (random.random((12, 3, 4, 6)) * random.integers(2, 256, (12, 1, 1, 1))).astype("u1")
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, 3))
    net[1].weight.data /= 50
    with warnings.catch_warnings(action="ignore"):
        prunery.save(net, preprocess.normalise(pixels), "m", None, preprocess, quantize="int16")
    model = replace(read_model("m", keep_sparse=True), confidence=Confidence(0.7))
    write_model(model, "m")
    write_wasm("m")
    engine, limits, expected = prunery.Engine("m", 1), [], []
    pictures = pixels.transpose(0, 2, 3, 1)
    for answer, spread in zip(engine.predict(pictures), spreads(pixels), strict=True):
        # The languages' exponentials may differ in the last bit.
        limits += [(answer.probability + each, 0) for each in (-1e-12, 1e-12)]
        limits += [(0, spread), (0, np.nextafter(spread, 128))]
    for each in limits:
        engine.confidence = Confidence(0.7, *each)
        expected.append([answer.sure for answer in engine.predict(pictures)])
    assert [expected[n][n // 4] for n in range(len(limits))] == [True, False] * 24
    script = """const model = await load();
    return given.limits.map(([threshold, least_spread]) => {
        Object.assign(model.confidence, { threshold, least_spread });
        return given.pictures.map((each) => model.predict(picture(each)).sure);
    });"""
    given = {"limits": limits, "pictures": list(map(as_json, pictures))}
    assert run_js(AS_PICTURE + script, given) == expected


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
    drawn = [
        (resample, resize, [(3, 4, 6), (1, 6, 4), (3, 3, 3)][random.integers(3)], (*sides, depth))
        for resample, resize, depth in itertools.product((None, *RESAMPLINGS), resizes, (1, 3, 4))
        for sides in random.integers(2, 40, (1, 2))
    ]
    unscaled = [(None, (4, 6)), (None, (4, 12)), (None, (9, 6)), ((9, 11), (9, 20)), ((7,), (7, 9))]
    kept = [(r, resize, (3, 4, 6), (*sides, 3)) for r in RESAMPLINGS for resize, sides in unscaled]
    for resample, resize, shape, size in drawn + kept:
        preprocess = Preprocess(random.random(shape[0]), (0.25,), resize, resample)
        pixels = random.integers(60, 196, size, np.uint8)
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
