import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
import yaml
from PIL import Image

import prunery
from prunery.importers.models.build import build_model
from prunery.importers.models.hugging_face import (
    construct,
    module_labels,
    module_preprocess,
    read_card,
)
from prunery.importers.models.image_processor import equivalent_preprocess, is_blue_first
from prunery.importers.models.weights import load_state, read_state
from tests.helpers import relative_error, result_of, write_folder

LABELS = ["red", "blue", "green"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
QUICK = "--epochs 1 --batch-size 16 --sparsity 0.5 --seed 1 --no-tensorboard --out o"


def saved(folder, model):
    model.save_pretrained(folder)
    hf.ViTImageProcessor(size=12, image_mean=[0.3, 0.4, 0.5], image_std=0.2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    torch.manual_seed(0)
    config = hf.ViTConfig(
        **SIZES,
        image_size=12,
        intermediate_size=16,
        initializer_range=0.3,
        id2label=dict(enumerate(LABELS)),
    )
    return saved(tmp_path_factory.mktemp("vit"), hf.ViTForImageClassification(config))


def settings_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.filterwarnings("ignore:The dense model scores")
def test_a_classifier_keeps_its_weights_labels_and_preprocessing(cli, vit):
    command = f"prune --arch hf:{vit} --dataset {write_folder('photos')} {QUICK}"
    cli(command)
    assert result_of("o")["classes"] == LABELS
    assert result_of("o")["epochs"] == {"prune": 1}
    assert settings_of("o")["optimizer"] == "adamw"
    picture = Image.open("photos/test/red/0.png").resize((30, 20))
    theirs = hf.pipeline("image-classification", str(vit))(picture)[0]
    ours = prunery.Engine("o/dense.prunery").predict(picture)[0]
    assert ours.label == theirs["label"]
    assert ours.probability == pytest.approx(theirs["score"], abs=0.01)
    assert "finished already" in cli(command).err


def test_misuses_of_a_folder_say_what_to_do(cli, vit):
    swapped = ",".join(reversed(LABELS))
    words = f"prune --arch {vit} --dataset {write_folder('photos')} --classes {swapped} --out o"
    assert "each other's names" in cli(words, 2).err
    assert "prune --arch" in " ".join(cli(f"bench {vit}", 2).err.split())


def test_other_classes_get_a_new_classifier_at_any_size(vit, capsys):
    photos = write_folder("photos", classes=["a", "b", "c"])
    result = prunery.prune(str(vit), photos, image_size=8, sparsity=0.3, epochs=1, seed=1, out="o")
    assert "new classifier" in capsys.readouterr().err
    assert result.model.config.id2label == {0: "a", 1: "b", 2: "c"}
    assert (result.epochs, settings_of("o")["dense_lr"]) == ({"dense": 1, "prune": 1}, 1e-4)
    before = hf.ViTForImageClassification.from_pretrained(vit)
    assert (
        relative_error(result.model.vit.embeddings.cls_token, before.vit.embeddings.cls_token)
        < 0.01
    )
    # One step at that rate teaches nothing, so this is the classifier's fit to the features.
    assert result.dense_test_accuracy > 70


def test_a_classifier_teaches_on_pictures_without_labels(cli, vit):
    cli(f"prune --arch hf:{vit} --dataset {write_folder('photos')}/train/red {QUICK}")
    assert result_of("o")["classes"] == LABELS


@pytest.mark.parametrize(
    "processor",
    [
        lambda: hf.ViTImageProcessor(size={"height": 48, "width": 32}, do_normalize=False),
        lambda: hf.DeiTImageProcessor(size=40, crop_size=32),
        lambda: hf.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32, do_rescale=False),
        lambda: hf.ConvNextImageProcessor(size=28, crop_pct=0.875),
        lambda: hf.ConvNextImageProcessor(size=384),
        lambda: hf.PPLCNetImageProcessor(resize_short=40, crop_size=32),
        lambda: hf.MobileViTImageProcessor(size=40, crop_size=32),
        lambda: hf.LevitImageProcessor(size=28, crop_size=28),
        lambda: hf.PoolFormerImageProcessor(size=36, crop_size=36),
        lambda: hf.EfficientNetImageProcessor(size={"height": 40, "width": 40}, resample=3),
    ],
)
def test_pictures_are_prepared_as_the_image_processor_does_it(processor):
    noise = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
    picture, theirs = Image.fromarray(noise).resize((160, 80)), processor()
    shape, ours = equivalent_preprocess(theirs, 3)
    expected = theirs(picture, return_tensors="pt")["pixel_values"][0]
    expected = expected.flip(0) if is_blue_first(theirs, 3) else expected
    assert relative_error(ours.normalise(ours.fit(picture, shape)), expected) < 0.02


def test_an_image_processor_that_does_more_needs_the_flags(cli, npz, vit):
    hf.DonutImageProcessor(size={"height": 12, "width": 12}).save_pretrained(
        shutil.copytree(vit, "m")
    )
    assert "--mean and --std" in " ".join(cli(f"prune --arch hf:m --dataset {npz}", 2).err.split())


@torch.no_grad()
def test_a_blue_first_model_takes_rgb(vit):
    processor = hf.MobileViTImageProcessor(size=12, crop_size=12)
    processor.save_pretrained(shutil.copytree(vit, "m"))
    theirs, ours = hf.ViTForImageClassification.from_pretrained("m"), construct("hf:m", 3).eval()
    load_state(ours, theirs.state_dict(), "m")
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8))
    card = read_card("hf:m")
    rgb = torch.from_numpy(card.preprocess.normalise(card.preprocess.fit(picture, card.shape)))
    expected = theirs(**processor(picture, return_tensors="pt")).logits
    assert relative_error(prunery.compact(ours, rgb[None])(rgb[None]), expected) < 1e-4
    with pytest.raises(prunery.PruneryError, match="blue first"):
        module_preprocess(theirs)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_the_librarys_own_file_fits_as_weights(vit, prefix):
    state = {prefix + n: v for n, v in read_state(vit / "model.safetensors").items()}
    ours, theirs = construct(f"hf:{vit}", 3), hf.ViTForImageClassification.from_pretrained(vit)
    load_state(ours, state, "it")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    with pytest.raises(prunery.PruneryError, match=r"classifier.\w+ \(\[3.* for \[5"):
        load_state(construct(f"hf:{vit}", 5), state, "it")


def test_a_backbones_own_file_fits_as_pretrained_weights_unless_it_is_deeper(vit):
    def start(**changes):
        backbone = hf.ViTModel(hf.ViTConfig.from_pretrained(vit, **changes))
        state = read_state(saved(Path("b"), backbone) / "model.safetensors")
        return backbone, build_model(f"hf:{vit}", 5, (3, 12, 12), pretrained=state)

    backbone, model = start()
    expected = {n: v for n, v in backbone.state_dict().items() if "pooler" not in n}
    torch.testing.assert_close(dict(model.vit.state_dict()), expected)
    with pytest.raises(prunery.PruneryError, match="unexpected"):
        start(num_hidden_layers=2)


@torch.no_grad()
def test_clip_takes_another_size():
    sizes = SIZES | {"image_size": 12, "intermediate_size": 16}
    theirs = hf.CLIPForImageClassification(hf.CLIPConfig(vision_config=sizes)).eval()
    ours, images = construct(f"hf:{saved('m', theirs)}", 2).eval(), torch.randn(2, 3, 8, 8)
    load_state(ours, read_state("m/model.safetensors"), "m")
    expected = theirs(images, interpolate_pos_encoding=True).logits
    assert relative_error(prunery.compact(ours, images)(images), expected) < 1e-4


def test_labels_may_be_numbered_by_strings(vit):
    model = hf.ViTForImageClassification.from_pretrained(vit)
    model.config.id2label = {"2": "c", "0": "a", "1": "b"}
    assert module_labels(model) == ("a", "b", "c")


def with_config(vit, **changes):
    config = Path(shutil.copytree(vit, "m"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def test_labels_are_made_unique_and_a_backbone_has_none(vit):
    with_config(vit, id2label={0: "crane", 1: "crane", 2: "hen"})
    assert read_card("hf:m").labels == ("crane (0)", "crane (1)", "hen")
    assert not read_card(f"hf:{saved('b', hf.ViTModel.from_pretrained(vit))}").labels


@pytest.mark.parametrize(
    ("changes", "lost", "words"),
    [
        ({"auto_map": {"AutoConfig": "own.C"}, "architectures": ["Own"]}, "", "code of its own"),
        ({"quantization_config": {"quant_method": "fp8"}}, "", "quantised already"),
        ({"model_type": "bert"}, "", "does not classify images"),
        ({"num_hidden_layers": 2}, "", "do not fit the model. Keys missing"),
        ({}, "config.json", "no folder with a config.json"),
        ({}, "preprocessor_config.json", "--mean and --std"),
        ({}, "model.safetensors", "cannot be loaded"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused_with_the_cause(
    cli, npz, vit, changes, lost, words
):
    with_config(vit, **changes)
    Path("m/own.py").write_text("open('ran', 'w')")
    if lost:
        Path("m", lost).unlink()
    assert words in " ".join(cli(f"prune --arch hf:m --dataset {npz} {QUICK}", 2).err.split())
    assert not Path("ran").exists() and not Path("o").exists()


def test_unnamed_labels_are_numbers_that_any_names_can_meet(cli, vit):
    with_config(vit, id2label={n: f"LABEL_{n}" for n in range(3)})
    cli(f"prune --arch hf:m --dataset {write_folder('photos')}/train/red {QUICK}")
    assert json.loads(cli("eval o --dataset photos --json").out)["images"] == 15


def test_a_model_for_several_labels_at_once_is_flagged(vit):
    with_config(vit, problem_type="multi_label_classification")
    with pytest.warns(prunery.PruneryWarning, match="one class"):
        read_card("hf:m")


@pytest.mark.filterwarnings("ignore:The dense model calls")
def test_a_module_keeps_its_label_names_and_normalisation(vit):
    model = hf.AutoModelForImageClassification.from_pretrained(vit)
    photos = write_folder("photos") / "train" / "red"
    result = prunery.prune(model, photos, image_size=12, sparsity=0.5, epochs=1, out="o")
    assert list(result.classes) == LABELS
    assert result.preprocess["mean"] == pytest.approx([0.3, 0.4, 0.5])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--arch microsoft/resnet-50", "give hf:microsoft/resnet-50"),
        ("--arch m/model.safetensors", "the whole folder"),
        ("--arch model.keras", "tf2onnx"),
        ("--arch hf:m --weights m", "with no --weights"),
    ],
)
def test_a_model_given_the_wrong_way_is_shown_the_right_one(cli, npz, vit, flags, words):
    with_config(vit)
    assert words in " ".join(cli(f"prune {flags} --dataset {npz}", 2).err.split())
