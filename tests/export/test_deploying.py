"""The manual's examples, and the command as a user meets it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import prunery
from benchmarks.browser import in_browser
from tests.export.building import examples, output_of
from tests.export.cases import classifier_file
from tests.helpers import blobs

# As in an install of the toolkit with --no-deps, beside the runtime.
WITHOUT_LIBRARIES = """
import sys
absent = "torch torchvision timm scipy matplotlib onnx onnxruntime filelock ziglang".split()
sys.modules.update(dict.fromkeys([*absent, "yaml", "rich", "jinja2"]))
from prunery.cli.main import main
for added, command in eval(sys.argv[1]):
    sys.modules.pop(added, None)
    print("status", main(command.split()), flush=True)
"""


@pytest.fixture
def answer(pruned_run):
    """Lays out the files that the examples name, and returns what each must print."""
    Path("runs").mkdir()
    Path("runs/photos").symlink_to(pruned_run)
    engine, images = prunery.Engine(pruned_run, 1), blobs()["x_test"]
    # C gives thousandths, so half a percent could round either way.
    pixels, found = next(
        (pixels, found)
        for pixels, found in zip(images, engine.predict(images), strict=True)
        if found.sure and round(1000 * found.probability) % 10 != 5
    )
    Image.fromarray(pixels).save("photo.png")
    pixels.tofile("photo.rgb")
    return f"{found.label} {found.probability:.0%}\n"


def export(cli, command):
    return cli(command.removeprefix("prunery "))


def test_the_python_example(answer):
    *_, program = examples("Python without torch")
    assert output_of([sys.executable, "-c", program]).decode() == answer


def test_the_c_example(answer, cli):
    command, program, shell = examples("C")
    printed = export(cli, command).out
    arena = int(re.findall(r"ARENA_BYTES (\d+)", Path("firmware/model.h").read_text())[0])
    assert "Flash: about" in printed and f"RAM: {arena / 1000:.1f} KB" in printed
    Path("main.c").write_text(program)
    assert output_of(["sh", "-ec", shell]).decode() == answer


@pytest.mark.parametrize("host", ["node", "chromium"])
def test_the_web_examples(host, answer, cli):
    if not shutil.which(host):
        pytest.skip(f"{host} is not installed")
    command, in_page, in_node = examples("The web")
    export(cli, command)
    if host == "node":
        Path("main.mjs").write_text(in_node)
        assert output_of(["node", "main.mjs"]).decode() == answer
    else:
        script = f"let said; console.log = (...words) => (said = words); {in_page} return said;"
        assert in_browser(Path(), script) == answer.split()


def test_a_command_names_the_library_that_it_lacks():
    c_export = f"export {classifier_file(2)} --format c --out c"
    Image.new("RGB", (4, 4)).save("a.png")
    steps = [
        ("", c_export, "'pyyaml'"),
        ("yaml", "predict m a.png", "'rich'"),
        ("rich", "predict m a.png", "a.png "),
        ("", c_export, "'jinja2'"),
        ("jinja2", "export m --format wasm --out w", "`wasm` extra"),
        ("", "export m --out m.onnx", "'onnx'"),
        ("", "demo", "'torch'"),
        ("", c_export, "Wrote model.h"),
    ]
    command = [sys.executable, "-c", WITHOUT_LIBRARIES, repr([step[:2] for step in steps])]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    found = re.findall(r"(.*?)status (\d)\n", printed, re.S)
    for (text, status), (*_, expected) in zip(found, steps, strict=True):
        assert expected in text and "Traceback" not in text
        assert status == ("0" if expected in ("a.png ", "Wrote model.h") else "2")


def test_an_export_replaces_only_an_earlier_one(cli):
    command = f"export {classifier_file(2)} --format c --out c"
    cli(command)
    result = json.loads(cli(f"{command} --name other --json").out)
    assert result["files"] == {each.name: each.stat().st_size for each in Path("c").iterdir()}
    header, source = Path("c/model.h"), Path("c/model.c")
    source.write_text(edited := "/* mine */\n" + source.read_text())
    assert "edited" in cli(command, 2).err
    assert source.read_text() == edited and "other_run" in header.read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--format c --out model.c", "writes a folder"),
        ("--format wasm --out m", "writes a folder"),
        ("--format wasm --out w --name a", "--name is for"),
        ("--format c --out c --quantize int8", "prunery quantize"),
        ("--out model.wasm", "--format wasm"),
    ],
)
def test_flags_that_do_not_go_together(flags, cause, cli):
    assert cause in cli(f"export {classifier_file(2)} {flags}", 2).err
    assert [each.name for each in Path().iterdir()] == ["m"]
