"""The exported page in real browsers. Starting one is dear, so each visit tries many things."""

import base64
import io
import itertools
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import prunery
from benchmarks.browser import in_browser
from prunery_runtime.graph.confidence import Confidence
from prunery_runtime.graph.model_file import read_model, write_model
from tests.export.building import write_wasm
from tests.export.cases import HOSTILE, classifier_file

WRONG = f"<b>{'notes' * 20}.jpg"
USER = """
async function until(is) {
  for (const end = Date.now() + 40000; !(await is()); await new Promise((on) => setTimeout(on, 5)))
    if (Date.now() > end) throw new Error(`It never came to ${is}`);
}
function user(view) {
  const page = view.document, $ = (selector) => page.querySelector(selector);
  async function seen() {
    await until(() => !$("#working").textContent);
    const bars = [...page.querySelectorAll("li")].map((bar) =>
      [...bar.children].map((each) => each.textContent));
    const error = $("#error").hidden ? null : $("#error").textContent;
    const [label, time] = [$("#label").textContent, $("#time").textContent];
    const guess = $("#guess").hidden ? null : $("#guess").textContent;
    return { label, guess, bars, time, error, width: page.documentElement.scrollWidth };
  }
  function give(name, how = "drop") {
    const data = new view.DataTransfer();
    const bytes = Uint8Array.from(atob(given[name]), (each) => each.charCodeAt());
    data.items.add(new view.File([bytes], name));
    const event = Object.assign(new view.Event(how, { bubbles: true }),
      { dataTransfer: data, clipboardData: data });
    if (how === "change") $("#file").files = data.files;
    $("#file").dispatchEvent(event);
    return seen();
  }
  return { view, $, seen, give };
}
async function visit(src, allow = "") {
  const frame = Object.assign(document.createElement("iframe"), { src, allow, width: 320 });
  await new Promise((loaded) => ((frame.onload = loaded), document.body.append(frame)));
  return user(frame.contentWindow);
}
"""
FROM_DISK = """
const { $, seen, give } = user(window), found = { photos: {} };
for (const [n, name] of Object.keys(given).entries())
  found.photos[name] = await give(name, ["drop", "paste", "change"][n % 3]);
$("#camera").click();
found.live = await seen();
const [track] = $("video").srcObject.getTracks(), shown = $("li");
await until(() => $("li") !== shown);
found.afterLive = await give("1.jpeg");
found.track = track.readyState;
return found;
"""
SERVED = """
const { view, $, seen, give } = await visit("site/"), found = { sides: [] };
found.refusal = await give(Object.keys(given).at(-1));

// The first photo's answer is held back until the second's is shown.
const { postMessage } = view.Worker.prototype;
const held = await new Promise((hold) => {
  view.Worker.prototype.postMessage = function (...message) { hold([this, message]); };
  give("2.jpeg");
});
found.working = $("#working").textContent;
view.Worker.prototype.postMessage = postMessage;
await give("1.jpeg");
postMessage.apply(...held);
await new Promise((late) => held[0].addEventListener("message", late));
found.overtaking = await seen();

// No fake camera has a side, so these take the one that is asked for, as a phone's would.
const devices = view.navigator.mediaDevices, open = devices.getUserMedia.bind(devices), tracks = [];
devices.getUserMedia = async (wanted) => {
  const stream = await open(wanted);
  tracks.push(Object.assign(stream.getTracks()[0], { getSettings: () => wanted.video }));
  return stream;
};
const choose = (value) => Object.assign($("#which"), { value }).dispatchEvent(new Event("change"));
for (const act of [() => $("#camera").click(), () => choose("user")]) {
  act();
  await seen();
  found.sides.push([tracks.at(-1).getSettings().facingMode, $("video").className]);
}
view.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape" }));
found.tracks = tracks.map((each) => each.readyState);

for (const name of ["missing", "damaged"]) found[name] = await (await visit(`${name}/`)).seen();
await fetch("/mend");
const mended = await visit("damaged/");
found.mended = await mended.give("1.jpeg");
await until(() => !$("#offline").hidden && !mended.$("#offline").hidden);

await fetch("/withdraw");
await visit("damaged/?again");
await until(async () => !(await navigator.serviceWorker.getRegistration("damaged/")));
await until(async () => (await caches.keys()).length === 1);

await fetch("/unplug").catch(() => {});
const offline = await visit("site/?again", "camera 'none'");
offline.$("#camera").click();
found.noCamera = await offline.seen();
found.offline = await offline.give("1.jpeg");
return found;
"""


def needs(browser):
    return pytest.mark.skipif(not shutil.which(browser), reason=f"{browser} is not installed")


@pytest.fixture
def photos():
    """Every EXIF orientation in every format that has one, and last a file that is no picture."""
    random, files = np.random.default_rng(0), {}
    for kind, turn in itertools.product(("jpeg", "webp", "png"), range(1, 9)):
        exif, file = Image.Exif(), io.BytesIO()
        exif[ExifTags.Base.Orientation], exif.endian = turn, "<>"[turn % 2]
        small = Image.fromarray(random.integers(90, 160, (5, 7, 3), np.uint8))
        small.resize((140, 100)).save(file, kind, exif=exif, quality=95)
        files[f"{turn}.{kind}"] = file.getvalue()
    Image.new("RGB", (9, 9)).save(file := io.BytesIO(), "png")
    files["black.png"] = file.getvalue()
    small.save(file := io.BytesIO(), "webp", exif=b"II*\0\xff\xff\0\0", lossless=True)
    return files | {"damaged-tags.webp": file.getvalue(), WRONG: b"no picture"}


def as_text(files):
    return {name: base64.b64encode(content).decode() for name, content in files.items()}


def assert_is_pythons(shown, photo):
    model = prunery.Engine("m", 1)
    logits = model(model.preprocess.normalise(model.preprocess.fit(photo, (3, 4, 6))[None]))
    expected = dict(
        zip(HOSTILE, 100 * torch.tensor(logits).ravel().softmax(0).numpy(), strict=True)
    )
    bars = {name: float(share.removesuffix("%")) for name, share in shown["bars"]}
    assert bars == pytest.approx(expected, abs=0.5)
    assert list(bars.values()) == sorted(bars.values(), reverse=True)
    (best,) = model.predict(photo)
    words = (best.label, None) if best.sure else ("Not sure", f"Best guess: {best.label}")
    assert (shown["label"], shown["guess"]) == words
    assert next(iter(bars)) == best.label and not shown["error"]
    assert re.fullmatch(r"This photo: .*\sms in the model, plus .*\sms to resize.", shown["time"])


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    "browser", [pytest.param(name, marks=needs(name)) for name in ("chromium", "firefox-esr")]
)
def test_one_file_labels_photos_upright_and_films(browser, photos, cli):
    # These photos are faint, and the model knows nothing.
    write_model(replace(read_model(classifier_file(5)), confidence=Confidence(1, 0.2, 1)), "m")
    cli("export m --format wasm --out page.html")
    assert {each.name for each in Path().iterdir()} == {"m", "page.html"}
    found = in_browser(
        Path(), USER + FROM_DISK, as_text(photos), browser=browser, from_disk=Path("page.html")
    )
    assert found["photos"].pop(WRONG)["error"].startswith(f"{WRONG} is not a picture")
    for name in photos.keys() - {WRONG}:
        assert_is_pythons(found["photos"][name], photos[name])
    assert (
        found["live"]["time"].startswith("Each frame: ") and found["live"]["bars"][0][0] in HOSTILE
    )
    assert found["photos"]["black.png"]["label"] == "Not sure"
    assert any(each["label"] in HOSTILE for each in found["photos"].values())
    assert_is_pythons(found["afterLive"], photos["1.jpeg"])
    assert found["track"] == "ended"


@needs("chromium")
def test_a_served_page_on_a_phone_through_mishaps(photos):
    write_wasm(classifier_file(5), "site")
    Path(shutil.copytree("site", "missing"), "model.wasm").unlink()
    Path(shutil.copytree("site", "damaged"), "model.wasm").write_text("<!doctype html>")
    os.utime("damaged/model.wasm", (0, 0))
    actions = {
        "/mend": lambda: shutil.copy("site/model.wasm", "damaged"),
        "/withdraw": Path("damaged/offline.js").unlink,
    }
    found = in_browser(Path(), USER + SERVED, as_text(photos), actions=actions)
    assert found["working"] == "Looking at the photo…"
    for visit in ("overtaking", "mended", "offline"):
        assert_is_pythons(found[visit], photos["1.jpeg"])
    assert found["sides"] == [["environment", ""], ["user", "mirrored"]]
    assert found["tracks"] == ["ended", "ended"]
    messages = {
        "refusal": f"{WRONG} is not a picture",
        "missing": "The model did not load. The server has no model.wasm",
        "damaged": "The model did not load. Its files are damaged",
        "noCamera": "The camera was refused. Allow it",
    }
    for mishap, start in messages.items():
        assert found[mishap]["error"].startswith(start) and not found[mishap]["bars"]
    assert all(found[each]["width"] <= 320 for each in (*messages, "offline"))


def test_one_file_replaces_nobodys_page_and_needs_a_model_of_photos(cli):
    Path("mine.html").write_text("mine")
    assert "exists" in cli(f"export {classifier_file(5)} --format wasm --out mine.html", 2).err
    assert Path("mine.html").read_text() == "mine"
    prunery.save(torch.nn.Flatten(), torch.randn(2, 3, 1, 1), "floats")
    assert "no normalisation" in cli("export floats --format wasm --out page.html", 2).err
