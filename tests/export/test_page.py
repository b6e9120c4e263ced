import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import prunery
from benchmarks.browser import in_browser
from tests.export.building import write_wasm
from tests.export.cases import classifier_file

DROPPING = """
const frame = Object.assign(document.createElement("iframe"), { src: "index.html", width: 320 });
await new Promise((loaded) => ((frame.onload = loaded), document.body.append(frame)));
const page = frame.contentDocument, error = page.querySelector("#error"), shown = [];
for (const name of given) {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([await (await fetch(name)).blob()], name));
  const answered = new Promise((done) =>
    new MutationObserver(done).observe(error, { attributes: true, childList: true }));
  page.querySelector("label").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
  await answered;
  const visible = [error, ...page.querySelectorAll("#answer p")].filter((p) => p.offsetParent);
  shown.push([page.documentElement.scrollWidth, ...visible.map((p) => p.textContent)]);
}
return shown;
"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_labels_photos_upright_and_names_a_wrong_file():
    write_wasm(classifier_file(5), ".")
    random, photos = np.random.default_rng(0), [f"{turn}.jpg" for turn in range(1, 9)]
    for turn, name in enumerate(photos, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = turn
        small = Image.fromarray(random.integers(90, 160, (5, 7, 3), np.uint8))
        small.resize((560, 400)).save(name, exif=exif, quality=95)
    wrong = f"<b>{'notes' * 20}.jpg"
    Path(wrong).write_text("no picture")
    first, refusal, *others = in_browser(Path(), DROPPING, [photos[0], wrong, *photos[1:]])
    assert refusal[1:] == [
        f"{wrong} is not a picture that this browser reads. Try a JPEG, PNG or WebP file."
    ]
    assert refusal[0] <= 320
    expected = prunery.Engine("m", 1).predict(photos)
    for (width, label, details), answer in zip([first, *others], expected, strict=True):
        assert width <= 320 and label == answer.label and " ms" in details
        assert float(details.split("%")[0]) == pytest.approx(100 * answer.probability, abs=1)
