"""The files of the library."""

import re
from collections.abc import Mapping

from prunery.export.c_text import templates_of
from prunery_runtime.errors import PruneryError
from prunery_runtime.graph.model_file import ModelFile

# With it, no name such as `time` or `Wire` can hide one of the toolchain's headers.
_ENDING = "_classifier"
# Arduino allows a library's name 63 characters.
_LONGEST_NAME = 63 - len(_ENDING)
_MANIFESTS = ("library.properties", "library.json", "CMakeLists.txt", "idf_component.yml")
_EXAMPLES = ("WithoutCamera", "Esp32Camera", "Nano33BleCamera")
_TEMPLATES = templates_of("prunery.export.arduino")


def library_name(name: str) -> str:
    """Also that of its header. ESP-IDF allows no two underscores in a row."""
    is_valid = re.fullmatch(r"(?!arduino)[a-z](_?[a-z0-9])*", name, re.ASCII | re.IGNORECASE)
    if not is_valid or len(name) > _LONGEST_NAME:
        raise PruneryError(
            f"--name {name!r} cannot name a library. Use up to {_LONGEST_NAME} ASCII letters and "
            "digits, with single _ between them, and start with a letter but not with `arduino`."
        )
    return name + _ENDING


def arduino_library(model: ModelFile, name: str, sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """By their paths in the library. `sources` are a back end's model.h and model.c for `name`."""
    library = library_name(name)
    header = sources["model.h"].replace(b" model.c ", f" {library}.c ".encode())
    source = sources["model.c"].replace(b'#include "model.h"', f'#include "{library}.h"'.encode())
    templates = {each: each for each in _MANIFESTS}
    templates |= {f"examples/{each}/{each}.ino": f"examples/{each}.ino" for each in _EXAMPLES}
    values = {"name": name, "NAME": name.upper(), "library": library}
    values["about"] = f"Tells which of {len(model.class_names)} classes a camera's frame shows."
    return {f"src/{library}.h": header, f"src/{library}.c": source} | {
        path: _TEMPLATES.get_template(template).render(values).encode()
        for path, template in templates.items()
    }
