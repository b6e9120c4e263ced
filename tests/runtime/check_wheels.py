"""Checks the built wheels. .ci/run runs it in an environment that has only the runtime's."""

import importlib.util
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import numpy as np
from PIL import Image

import prunery_runtime

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "format-1"


def requirements_of_whole_wheel(package):
    """The wheel must hold its own package's files, all of them, and no others."""
    (path,) = Path(sys.argv[1]).glob(f"{package}-*.whl")
    files = (each for each in (ROOT / "src" / package).rglob("*") if each.is_file())
    source = {each.relative_to(ROOT / "src").as_posix() for each in files if each.suffix != ".pyc"}
    with zipfile.ZipFile(path) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert packed == source, packed ^ source
        (metadata,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        return message_from_bytes(wheel.read(metadata)).get_all("Requires-Dist")


required = requirements_of_whole_wheel("prunery") + requirements_of_whole_wheel("prunery_runtime")
own = [each for each in required if each.startswith("prunery")]
assert own == [f"prunery-runtime=={prunery_runtime.__version__}"], own

assert Path(prunery_runtime.__file__).is_relative_to(sys.prefix)
assert not any(map(importlib.util.find_spec, ("torch", "scipy", "prunery")))
known = np.load(FIXTURES / "answers.npz")
logits = prunery_runtime.Engine(FIXTURES / "every-operation.prunery")(known["images"])
assert np.abs(logits - known["logits"]).max() < 1e-4 * np.abs(known["logits"]).max()
Image.new("RGB", (40, 30), "red").save("photo.jpg")
(answer,) = prunery_runtime.Engine(FIXTURES / "run").predict(["photo.jpg"])
print(f"photo.jpg: {answer.label} {answer.probability:.0%}")
