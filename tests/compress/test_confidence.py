"""Choosing a model's confidence, keeping it, and reporting how it holds up."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

import prunery
from prunery.commands.inputs.gather import Given, gather_inputs
from prunery.compress.confidence.figures import calibration_error
from prunery.compress.confidence.fitting import with_confidence
from prunery.compress.confidence.rules import least_spread_for, temperature_for, threshold_for
from prunery.compress.labelled import LabelledImages
from prunery.data.split import Split
from prunery.train.recipes.registry import settings_for
from prunery_runtime.graph.confidence import Confidence, probabilities, spreads
from prunery_runtime.graph.graph import Graph
from prunery_runtime.graph.model_file import ModelFile, read_model, write_model
from tests.helpers import blobs, result_of


def honest(count, classes, lead):
    """Logits, and labels that are drawn with just their probabilities."""
    random = np.random.default_rng(0)
    logits = lead * random.standard_normal((count, classes))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(1)


def fitted(outputs, labels, ending="logits", may_sharpen=True):
    return temperature_for(outputs, labels, ending, may_sharpen=may_sharpen)


@pytest.mark.parametrize("classes", [2, 5, 81])
@pytest.mark.parametrize("true", [0.4, 1, 3])
def test_many_images_find_the_true_temperature(classes, true):
    logits, labels = honest(5000, classes, 3)
    found = fitted(true * logits, labels)
    assert found == pytest.approx(true, rel=0.12)
    assert fitted(true * logits, labels, may_sharpen=False) == pytest.approx(max(1, found), 0.01)


def test_every_ending_gets_the_same_temperature():
    logits, labels = honest(2000, 2, 1)
    single, expected = 2 * np.diff(logits), pytest.approx(fitted(2 * logits, labels), 0.01)
    assert fitted(single, labels) == fitted(expit(single), labels, "probabilities") == expected
    assert fitted(softmax(2 * logits, 1), labels, "probabilities") == expected
    assert fitted(expit(2 * logits), labels, "probabilities") == 1


def test_one_saturated_mistake_does_not_flatten_a_sigmoid():
    logits, labels = honest(400, 2, 2)
    outputs = expit(np.diff(logits))
    outputs[0] = 1 - labels[0]
    assert fitted(outputs, labels, "probabilities") < 1.3


@pytest.mark.parametrize("count", [0, 1, 5, 15, 100, 2000])
def test_a_perfect_score_sharpens_only_as_far_as_its_size_shows(count):
    labels = np.arange(count) % 2
    logits = np.log(9) * np.eye(2)[labels]
    temperature = fitted(logits, labels)
    if count <= 15:
        assert temperature == 1
    else:
        assert probabilities(logits, "logits", temperature).min(1).sum() == pytest.approx(2, 0.1)
    assert fitted(10 * logits, labels) == 1


@pytest.mark.parametrize(
    ("classes", "lead"), [(2, 0.8), (2, 40), (5, 3), (5, 100), (81, 7), (81, 200)]
)
def test_the_threshold_catches_most_mistakes_and_keeps_most_right_answers(classes, lead):
    logits, labels = honest(8000, classes, lead)
    chances = softmax(logits, 1)
    right, sure = chances.argmax(1) == labels, chances.max(1) >= threshold_for(chances)
    assert 0.65 < right.mean() < 0.76 or right.mean() > 0.985
    assert sure[right].mean() > 0.5 and sure[~right].mean() < 0.4


def test_a_model_that_guesses_is_never_sure():
    (logits, _), labels = honest(1000, 2, 5), np.arange(1000) % 2
    chances = probabilities(logits, "logits", fitted(logits, labels))
    assert (chances.max(1) >= threshold_for(chances)).mean() < 0.01


def test_blank_frames_fall_below_the_least_spread_and_faint_photos_do_not():
    random = np.random.default_rng(0)
    photos = random.normal(128, random.uniform(20, 60, (60, 1, 1, 1)), (60, 3, 8, 8))
    dark = random.normal(10, 5, (20, 3, 8, 8)).clip(0)
    assert spreads(dark).max() < least_spread_for(spreads(photos))
    photos[0] = 0
    for scale in (1, 0.05):
        found = spreads(scale * photos)
        assert found[0] < least_spread_for(found) < found[1:].min()
    # Where flat pictures are what the model is for, they are not blank.
    assert least_spread_for(np.zeros(10)) == 0
    assert least_spread_for(np.array([np.nan, 6.0])) == 3


def test_images_that_flatter_a_model_do_not_sharpen_it():
    labels, hashes = np.arange(200) % 2, [f"{n:016x}" for n in range(400)]
    pixels, outputs = torch.randint(256, (200, 2, 4, 4)).byte(), np.eye(2)[labels]
    outputs[0] = np.nan
    train, val = (Split.whole(pixels, labels, hashes=h) for h in (hashes[:200], hashes[200:]))
    images = LabelledImages(train, val, val, (2, 4, 4), prunery.Preprocess())

    def temperature(**changes):
        model = with_confidence(ModelFile(Graph([2, 1, 1])), outputs, replace(images, **changes))
        return model.confidence.temperature

    assert temperature() < 0.3
    assert temperature(unlabelled=True) == temperature(val_may_be_seen=True) == 1
    assert temperature(val=train) == 1


def test_only_a_start_from_elsewhere_may_have_seen_the_validation_images(npz, pruned_run):
    def may_be_seen(**values):
        settings = settings_for("train", {"arch": "tests.nets:tiny", "dataset": str(npz), **values})
        return gather_inputs(settings.fixing(seed=0), Given()).data.val_may_be_seen

    with open("mine.safetensors", "wb") as file:
        file.write((pruned_run / "weights.safetensors").read_bytes())
    assert may_be_seen(weights="mine.safetensors")
    assert not may_be_seen(weights="mine.safetensors", val_from_test=True)
    assert not may_be_seen(weights=str(pruned_run)) and not may_be_seen()


def test_the_calibration_error_is_the_mean_gap_within_bins():
    claimed, right = np.array([0.55, 0.55, 0.95, 1.0]), np.array([True, True, False, True])
    assert calibration_error(claimed, right) == pytest.approx(100 * (0.45 + 0.475) / 2)


def test_a_run_records_what_predict_does_on_the_test_images(pruned_run):
    engine, arrays, result = prunery.Engine(pruned_run, 1), blobs(), result_of(pruned_run)
    answers, figures = engine.predict(arrays["x_test"]), result["confidence"]
    assert asdict(read_model(pruned_run / "model.prunery").confidence).items() <= figures.items()
    right = np.array([each.index for each in answers]) == arrays["y_test"]
    sure, claimed = np.array([each.sure for each in answers]), [a.probability for a in answers]
    assert figures["sure_test_images"] == sure.sum() > 0
    assert figures["sure_test_accuracy"] == pytest.approx(100 * right[sure].mean())
    assert figures["calibration_error"] == pytest.approx(
        calibration_error(np.array(claimed), right), abs=1e-3
    )
    assert f'"not sure" below {figures["threshold"]:.0%}' in " ".join(result["verdict"]["reasons"])
    assert not any(each.sure for each in engine.predict(np.zeros((1, 8, 8, 3), np.uint8)))


def test_a_confidence_outlasts_saving_and_onnx_but_not_training(cli, npz, pruned_run):
    own, example = Confidence(1.7, 0.8, 3), torch.zeros(1, 3, 8, 8)
    write_model(replace(read_model(pruned_run / "model.prunery"), confidence=own), "m.prunery")
    cli("export m.prunery --out m.onnx")
    for path in ("m.onnx", "m.prunery"):
        module = prunery.load(path)
        assert read_model(prunery.save(module, example, "again")).confidence == own
    next(module.parameters()).data += 0.1
    assert read_model(prunery.save(module, example, "changed")).confidence is None
    printed = cli(f"quantize m.onnx --dataset {npz} --out q.prunery --json").out
    assert read_model(json.loads(printed)["path"]).confidence == own


def test_quantize_calibrates_a_file_that_was_not(cli, npz, pruned_run):
    model = read_model(pruned_run / "model.prunery")
    write_model(replace(model, confidence=None), "m")
    cli(f"quantize m --dataset {npz} --out q.prunery")
    found = read_model("q.prunery").confidence
    # Away from its run, nothing shows that the model has not seen these images.
    assert found.temperature >= 1 and found.threshold >= 0.67 and found.least_spread == 8
