"""The library, built by Arduino's builder for the small platform in arduino/, and by CMake."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import prunery
from tests.export.building import output_of
from tests.export.cases import as_frame

PLATFORM = Path(__file__).with_name("arduino")
BOARD = (
    "qemu-system-arm -M mps2-an386 -display none -kernel build/sketch.elf -chardev stdio,id=o "
    "-semihosting-config enable=on,chardev=o -device loader,file=scene,addr=0x21000000"
)
BOTH = """
#include <time_classifier.h>
#include <B_classifier.h>
alignas(64) uint8_t arena[TIME_ARENA_BYTES + B_ARENA_BYTES];
void setup() {}
void loop() {
  const time_frame first = {SCENE, 160, 120, TIME_RGB565, 0};
  const B_frame second = {SCENE, 160, 120, B_RGB565, 0};
  Serial.println(time_classes[time_classify(&first, nullptr, arena)]);
  Serial.println(B_classes[B_classify(&second, nullptr, arena)]);
}
"""


def colour_file(path="m", classes=("red", "green", "blue")):
    """It names a picture's strongest channel."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    model[2].weight.data = 4 * torch.eye(3)
    images = torch.rand(16, 3, 1, 1) * torch.rand(16, 3, 8, 8)
    return prunery.save(model, images, path, classes, {"mean": 0, "std": 1}, quantize="int16")


@pytest.fixture
def scene():
    """What the stand-in cameras see: blue, with red sides that the crop leaves out."""
    rgb = np.full((120, 160, 3), (255, 0, 0), np.uint8)
    rgb[:, 10:150] = 40, 60, 100
    rgb[60:, 10:150, 2] = 240
    frame, picture = as_frame(rgb, "RGB565")
    Path("scene").write_bytes(frame[-160 * 120 * 2 :])
    return picture


def printed_by(sketch):
    for program in ("arduino-builder", "arm-none-eabi-g++", "qemu-system-arm"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    Path("build").mkdir()
    # Debian's builder keeps its own settings in the first.
    folders = [("-hardware", "/usr/share/arduino-builder"), ("-hardware", PLATFORM / "hardware")]
    folders += [("-libraries", PLATFORM / "libraries"), ("-libraries", "libraries")]
    folders += [("-tools", "build"), ("-build-path", "build")]
    flags = [word for flag, folder in folders for word in (flag, Path(folder).absolute())]
    command = ["arduino-builder", *flags, "-fqbn", "qemu:arm:m4", Path(sketch).absolute()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode and "warning" not in (done.stdout + done.stderr).lower(), done
    return output_of(["timeout", "60", *BOARD.split()]).decode()


def said(answer):
    words = f"{answer.label}, {round(1000 * answer.probability) // 10}%, in 0 ms\n"
    return words if answer.sure else f"not sure, perhaps {words}"


@pytest.mark.parametrize("example", ["Esp32Camera", "Nano33BleCamera", "WithoutCamera"])
def test_each_example_prints_the_engines_answer(example, scene, cli):
    cli(f"export {colour_file()} --format arduino --out libraries/colours")
    if example == "WithoutCamera":
        y, x = np.mgrid[:120, :160]
        _, scene = as_frame(np.dstack([x // 5 * 8, y // 2 * 4, 0 * x]).astype(np.uint8), "RGB565")
    (answer,) = prunery.Engine("m", 1).predict(scene)
    assert printed_by(f"libraries/colours/examples/{example}/{example}.ino") == said(answer)


def test_two_libraries_live_in_one_sketch(scene, cli):
    cli(f"export {colour_file()} --format arduino --name time --out libraries/a")
    cli(f"export {colour_file('n', 'rgb')} --format arduino --name B --out libraries/b")
    Path("Both").mkdir()
    Path("Both/Both.ino").write_text(BOTH)
    assert printed_by("Both/Both.ino") == "blue\nb\n"


# As ESP-IDF includes a component: its function makes the library, and names it.
AS_IN_ESP_IDF = """
set(ESP_PLATFORM 1)
macro(idf_component_register)
    cmake_parse_arguments(GIVEN "" "" "SRCS;INCLUDE_DIRS" ${ARGN})
    set(COMPONENT_LIB model_classifier)
    add_library(${COMPONENT_LIB} ${GIVEN_SRCS})
    target_include_directories(${COMPONENT_LIB} PUBLIC ${GIVEN_INCLUDE_DIRS})
endmacro()
"""


@pytest.mark.parametrize("opening", ["", AS_IN_ESP_IDF], ids=["plain", "component"])
def test_cmake_takes_it(opening, cli):
    cli(f"export {colour_file()} --format arduino --out colours")
    Path("CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.16)\nproject(app C)\n{opening}\n"
        "add_subdirectory(colours)\nadd_executable(app main.c)\n"
        "target_link_libraries(app model_classifier)\n"
    )
    Path("main.c").write_text("""
    #include <stdio.h>
    #include <model_classifier.h>
    static _Alignas(64) char arena[MODEL_ARENA_BYTES];
    int main(void) {
        const model_frame frame = {"\\1\\377\\1", 1, 1, MODEL_RGB888, 0};
        puts(model_classes[model_classify(&frame, NULL, arena)]);
    }
    """)
    output_of("cmake -B build -DCMAKE_C_FLAGS=-DPRUNERY_PLAIN".split())
    output_of("cmake --build build".split())
    assert output_of(["build/app"]) == b"green\n"


def test_the_sealed_manifests_parse_and_agree(cli):
    cli(f"export {colour_file()} --format arduino --name My_net2 --out a")
    properties = dict(re.findall(r"^(\w+)=(.*)", Path("a/library.properties").read_text(), re.M))
    platformio = json.loads(Path("a/library.json").read_text())
    component = yaml.safe_load(Path("a/idf_component.yml").read_text())
    assert properties["name"] == platformio["name"] == "My_net2_classifier"
    assert properties["version"] == platformio["version"] == component["version"]
    assert properties["includes"] == platformio["headers"]
    assert "My_net2_classifier.c " in Path("a/src", properties["includes"]).read_text()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_export_replaces_only_its_own_unedited_files(cli):
    cli(f"export {colour_file(classes='xyz')} --format arduino --out a")
    for path, content in contents("a").items():
        path.write_bytes(content.replace(b"\n", b"\r\n"))
    again = f"export {colour_file(classes='rgb')} --format arduino --out a"
    cli(again)
    written = contents("a")
    assert len(written) == 9 and b'"r",' in written[Path("a/src/model_classifier.c")]
    for path, content in written.items():
        path.write_bytes(b" " + content)
        assert f"{path} exists" in " ".join(cli(again, 2).err.split())
        assert contents("a") == written | {path: b" " + content}
        path.write_bytes(content)


def test_a_file_in_a_folders_place_stops_the_whole_export(cli):
    Path("a").mkdir()
    Path("a/examples").write_text("mine")
    assert (
        "not a folder"
        in cli(f"export {colour_file(classes='rgb')} --format arduino --out a", 2).err
    )
    assert contents("a") == {Path("a/examples"): b"mine"}


@pytest.mark.parametrize("name", ["a__b", "a_", "ArduinoNet", "a" * 53])
def test_a_name_that_a_tool_would_refuse_is_refused(name, cli):
    command = f"export {colour_file(classes='rgb')} --format arduino --name {name} --out a"
    assert "cannot name a library" in " ".join(cli(command, 2).err.split())


def test_a_model_that_takes_no_pictures_is_refused(cli):
    prunery.save(nn.Conv2d(3, 2, 1), torch.randn(1, 3, 4, 4), "m")
    assert "--format c" in cli("export m --format arduino --out a", 2).err
    assert not Path("a").exists()
