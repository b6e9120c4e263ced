import json
import shutil
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import prunery
from prunery.cli import training_commands
from prunery.cli.main import main
from prunery.commands import fit as job
from prunery.compress.fit import building, clock, starts, strategy, teacher
from prunery.compress.fit import photos as sized
from prunery.importers.models import build
from prunery.runs.folder import RunFolder
from tests.helpers import lived_in, result_of

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
QUICK = "--image-size 32 --seed 1 --no-tensorboard"


def narrow_net(arch, pretrained=False, num_classes=1000, **_):
    """A MobileNet of four blocks, in place of every net, with statistics that suit photos."""
    from timm.models._efficientnet_builder import decode_arch_def
    from timm.models.mobilenetv3 import MobileNetV3

    blocks = "ds_r1_k3_s2_c8 ir_r1_k3_s2_e2_c8 ir_r2_k3_s2_e6_c24_se0.25 cn_r1_k1_s1_c64"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stages = decode_arch_def([[each] for each in blocks.split()])
        model = MobileNetV3(stages, num_classes, stem_size=8, num_features=128)
        if pretrained:
            lived_in(model, 2 * torch.randn(16, 3, 1, 1) + torch.randn(16, 3, 32, 32))
    return model


@pytest.fixture(scope="module", autouse=True)
def small_and_short():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("timm.create_model", narrow_net)
        patch.setattr(build, "check_arch", cache(build.check_arch))
        patch.setattr(clock, "FEWEST_STEPS", 4)
        patch.setattr(job, "BASELINE_EPOCHS", 4)
        patch.setattr(building, "_IMAGES", 32)
        patch.setattr(sized.Photos, "epochs_for", lambda *_: 3)
        yield


def write_photos(root, count=20, colours=COLOURS, first=0):
    for name, colour in colours.items():
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + count):
            random = np.random.default_rng([number, *colour])
            blots = (colour + random.normal(0, 35, (4, 5, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(blots).resize((50, 40)).save(Path(root, name, f"{number}.png"))
    return Path(root)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, photos, small_and_short):
    out = tmp_path_factory.mktemp("fitted")
    assert main(f"fit {photos} {QUICK} --arch v3-small --max-size 10KB --out {out}".split()) == 0
    return out


@pytest.fixture
def one_round(monkeypatch):
    monkeypatch.setattr(strategy, "next_level", lambda *_: None)


def sides_of(run):
    split = json.loads(Path(run, "split.json").read_text())
    return {entry: part for part in ("train", "val", "test") for entry in split[part]}


def test_the_file_is_within_the_limit_and_scores_as_reported(fitted, photos, cli):
    result = result_of(fitted)
    assert result["file_bytes"] == (fitted / "model.prunery").stat().st_size <= 10_000
    assert result["sparsity"] > 0.2 and result["test_accuracy"] > 80
    for name, key in ("model", "test_accuracy"), ("dense", "dense_test_accuracy"):
        scored = json.loads(cli(f"eval {fitted}/{name}.prunery --dataset {photos} --json").out)
        assert scored["accuracy"] == pytest.approx(result[key])
        assert scored["images"] == result["test_images"]
    assert result["baseline_file_bytes"] > 3 * result["file_bytes"]
    assert result["baseline_latency_ms"] in result["latency_ms"].values()


def test_the_labels_are_judged_by_a_net_that_never_saw_them(fitted):
    result = result_of(fitted)
    review = result["review"]
    assert not review["judge_saw_labels"] and review["labels_checked"] == result["train_images"]
    assert review["mistakes"] == sum(row["images"] - row["correct"] for row in result["by_class"])


def test_every_candidate_is_a_file_that_exports(fitted, cli):
    points = result_of(fitted)["goal"]["points"]
    assert len(points) >= 3
    for point in points:
        file = RunFolder(fitted).stage_model(point["name"])
        assert file.stat().st_size == point["file_bytes"]
        assert f"stages/{file.name}" in (fitted / "report.html").read_text()
        cli(f"export {file} --out {point['name']}.onnx")


def test_other_commands_take_the_run(fitted, photos, cli, drawn):
    timed = json.loads(cli(f"bench {fitted} --seconds 1 --no-int8 --dataset {photos} --json").out)
    assert timed["accuracy"]["engine"] == result_of(fitted)["test_accuracy"]
    assert not cli(f"report {fitted} --out page").err
    assert "Baseline" in Path("page/report.html").read_text()
    arch = result_of(fitted)["arch"]
    cli(f"train --arch {arch} --weights {fitted} --dataset {photos} --epochs 1 --out on")


def test_the_same_command_is_finished_and_more_minutes_go_on(fitted, photos, cli):
    shutil.copytree(fitted, "run")
    command = f"fit {photos} {QUICK} --arch v3-small --max-size 10KB --out run"
    Path("run/report.html").unlink()
    assert "finished already" in cli(command).err and Path("run/report.html").exists()
    printed = cli(f"{command} --minutes 20").err
    assert "Going on" in printed and "Training the baseline" not in printed
    before, after = (result_of(each)["goal"]["points"] for each in (fitted, "run"))
    assert after[: len(before)] == before and len(after) > len(before)
    assert sides_of("run") == sides_of(fitted)
    assert not [*Path("run").glob("*.*.????????")]


def test_a_limit_out_of_reach_fails(photos, cli):
    printed = cli(f"fit {photos} {QUICK} --arch tiny --max-size 300 --out run", 1)
    assert "--max-size 300 bytes" in printed.err
    assert not Path("run/model.prunery").exists() and Path("run/report.html").exists()
    assert f"prunery fit {photos}" in result_of("run")["next_step"]["command"]


def test_an_accuracy_out_of_reach_raises(one_round):
    root = write_photos("noise", 40, {"one": (99, 99, 99), "other": (100, 100, 100)})
    with pytest.raises(prunery.RunFailedError, match="--min-accuracy 100"):
        prunery.fit(root, min_accuracy=100, image_size=32, arch=["tiny"], seed=1, out="run")
    assert result_of("run")["val_accuracy"] < 100
    assert not Path("run/model.prunery").exists()


def test_by_default_it_is_cheaper_than_the_baseline_and_as_accurate(photos, one_round):
    result = prunery.fit(photos, image_size=32, seed=1, out="run")
    assert result.val_accuracy >= result.dense_val_accuracy
    assert result.file_bytes < result.baseline_file_bytes / 2
    images = torch.randn(4, *result.input_shape)
    assert torch.allclose(result.model(images), prunery.load(result.path)(images), atol=0.3)


def test_ctrl_c_keeps_the_best_so_far_and_the_command_goes_on(photos, cli, monkeypatch, one_round):
    def interrupted(*_):
        assert prunery.Engine("run").predict([photos / "red/0.png"])[0].label in COLOURS
        raise KeyboardInterrupt

    command = f"fit {photos} {QUICK} --arch tiny --out run"
    with monkeypatch.context() as patch:
        patch.setattr(building.Builder, "tuning", interrupted)
        assert "stopped early" in cli(command, 130).out
    assert result_of("run")["stage"] == "baseline-int16" and Path("run/model.prunery").exists()
    assert "Training the baseline" not in cli(command).err
    assert len(result_of("run")["goal"]["points"]) > 1


def test_a_second_ctrl_c_leaves_the_best_so_far(fitted, photos, cli, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    shutil.copytree(fitted, "run")
    monkeypatch.setattr(building.Builder, "recovery", interrupted)
    monkeypatch.setattr("prunery.commands.run.finish.checked_build", interrupted)
    cli(f"fit {photos} {QUICK} --arch v3-small --max-size 10KB --out run --minutes 20", 130)
    assert Path("run/model.prunery").read_bytes() == (fitted / "model.prunery").read_bytes()


@pytest.mark.parametrize(
    "name", ["goal.json", "stages/baseline-int16.prunery", "stages/v3-small-32.safetensors"]
)
@pytest.mark.parametrize("harm", [Path.unlink, partial(Path.write_text, data="{")])
def test_a_run_that_cannot_go_on_is_left_as_it_is(fitted, photos, cli, name, harm):
    run = shutil.copytree(fitted, Path("run"))
    harm(run / name)
    before = {file: file.read_bytes() for file in run.rglob("*.*")}
    command = f"fit {photos} {QUICK} --arch v3-small --max-size 10KB --out run --minutes 20"
    assert Path(name).name in cli(command, 2).err
    assert before == {file: file.read_bytes() for file in run.rglob("*.*")}


def test_a_run_does_not_go_on_from_another_start(fitted, photos, cli):
    shutil.copytree(fitted, "run")
    command = f"fit {photos} {QUICK} --arch v3-small --max-size 10KB --out run --from {fitted}"
    assert "--from had other contents" in cli(command, 2).err


def test_from_a_run_it_keeps_the_split_and_limits_and_learns_a_class(fitted, photos, cli):
    shutil.copytree(photos, "more")
    write_photos("more", 8, first=20)
    record = json.loads((shutil.copytree(fitted, Path("may")) / "run.json").read_text())
    record["settings"]["augment"] = False
    Path("may/run.json").write_text(json.dumps(record))
    write_photos("more", colours={"amber": (220, 200, 20)})
    cli("fit more --from may --seed 1 --no-tensorboard --out run")
    assert "augment: false" in Path("run/config.yaml").read_text()
    result = result_of("run")
    assert result["classes"] == [*result_of(fitted)["classes"], "amber"]
    assert sides_of("run").items() >= sides_of(fitted).items()
    assert result["file_bytes"] <= 10_000 and result["input_shape"] == [3, 32, 32]
    assert all(row["images"] for row in result["by_class"]) and result["test_accuracy"] > 70
    assert "run" in cli(f"report {fitted} run --out both").out


@pytest.mark.parametrize(("baseline", "taught"), [(0.0, True), (100.0, False)])
def test_a_teacher_labels_photos_only_if_it_beats_the_baseline(
    photos, monkeypatch, baseline, taught
):
    def labels(builder, split):
        with monkeypatch.context() as patch:
            patch.setattr(builder.measurements, "baseline_accuracy", baseline)
            given = teacher.teachers_labels(builder, split)
        found.update({split.name(number): label for number, label in enumerate(given)})
        return given

    found = {}
    monkeypatch.setattr(job, "teachers_labels", labels)
    monkeypatch.setattr("prunery.data.near_duplicates._COPY", 0.99999)
    Path("loose").mkdir()
    for file in [*write_photos("new", 10, first=50).glob("*/*"), *photos.glob("*/*")]:
        shutil.copy(file, f"loose/{file.parent.name}-{file.name}")
    options = {"max_size": "1MB", "image_size": 32, "arch": "tiny", "seed": 1}
    result = prunery.fit(photos, unlabelled="loose", out="run", **options)
    held_out = {e.split()[1].replace("/", "-") for e, s in sides_of("run").items() if s != "train"}
    assert len(found) >= 30 and not held_out & found.keys()
    assert found.keys() >= {f"red-{number}.png" for number in range(50, 60)}
    assert "red-50.png" in {e.split()[1] for e, s in sides_of("run").items() if s == "train"}
    right = [name.startswith(result.classes[n]) for name, n in found.items() if n >= 0]
    assert all(right) and bool(right) == taught and result.fit["taught_images"] == len(right)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give the photos"),
        ("{photos} --arch resnet", "no net like 'resnet'"),
        ("{photos} --minutes 0.001", "Give --minutes"),
        ("{photos} --min-accuracy 0.9", "must be above 1"),
        ("{photos} --from {pruned}", "takes a run of `fit`"),
        ("{photos}/red", "have no labels"),
        ("few.npz --minutes 0.001", "Give --minutes"),
        ("few", "too few photos"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(photos, pruned_run, cli, words, message):
    write_photos("few", 4)
    pixels = np.random.default_rng(0).integers(0, 255, (40, 8, 8), np.uint8)
    np.savez("few.npz", x_train=pixels, y_train=np.arange(40) % 2)
    assert message in cli(f"fit {words.format(photos=photos, pruned=pruned_run)} --out run", 2).err
    assert not Path("run").exists()


def test_without_a_network_it_uses_what_is_cached_or_says_what_to_fetch(monkeypatch, capsys):
    def fetch(cached, arch, _):
        if cached not in arch:
            raise prunery.PruneryError("No network.")
        return {}

    monkeypatch.setattr(starts, "pretrained_state", partial(fetch, "small_100"))
    fetched = starts.fetch_weights(starts.archs_named(""))
    assert fetched.keys() == {starts.BASELINE_ARCH, starts.SMALL_ARCH}
    assert "hf download timm/mobilenetv3_large_100.ra_in1k" in capsys.readouterr().err
    monkeypatch.setattr(starts, "pretrained_state", partial(fetch, "large"))
    with pytest.raises(prunery.PruneryError, match="hf download timm/mobilenetv3_small_100"):
        starts.fetch_weights(starts.archs_named("large"))


def test_the_demo_ends_with_the_table_and_the_report(cli, monkeypatch, photos, one_round):
    monkeypatch.setattr(training_commands, "DEMO", {"dataset": photos, "image_size": 32, "seed": 1})
    printed = cli("demo").out
    assert "Baseline, float32" in printed and "Worst class" in printed
    assert printed.endswith("Report: runs/demo/report.html\n")


def test_a_board_is_the_budget_and_its_estimate_the_time(photos, cli, one_round):
    cli(f"fit {photos} {QUICK} --arch v3-small --board pico --max-flash 24KB --out run")
    result = result_of("run")
    baseline, *_ = points = result["goal"]["points"]
    delivered = next(each for each in points if each["name"] == result["stage"])
    assert result["flash_bytes"] == delivered["flash_bytes"] <= 24_000 < baseline["flash_bytes"]
    assert result["board_ms"] == delivered["latency_ms"] and "cut" in result["stage"]
    assert json.loads(cli("export run --format arduino --out library --json").out)["fits"]
