"""An export's folder. Each file ends in a seal, by which a later export knows that it may go."""

import zlib
from collections.abc import Mapping
from pathlib import Path

from prunery.export.portable.wasm_export import custom_section
from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import PruneryError

_COMMENTS = {".c": "/* {} */\n", ".h": "/* {} */\n", ".html": "<!-- {} -->\n"}
_COMMENTS |= dict.fromkeys((".js", ".mjs"), "// {}\n")


def write_files(folder: Path, files: Mapping[str, bytes]) -> dict[str, int]:
    """All of them or, if one would replace somebody's work, none. Returns their sizes."""
    for path in (folder / name for name in files):
        if path.exists() and not (path.is_file() and _is_replaceable(path)):
            raise PruneryError(
                f"{path} is not an earlier export, or has been edited since. Nothing was "
                "written: move it away, or name another folder."
            )
    sealed = {name: content + _seal(Path(name), content) for name, content in files.items()}
    for name, content in sealed.items():
        write_atomically(folder / name, content)
    return {name: len(content) for name, content in sealed.items()}


def _seal(path: Path, content: bytes) -> bytes:
    text = f"Exported by prunery, CRC-32 {zlib.crc32(content):08x}"
    if path.suffix == ".wasm":
        return custom_section("seal", text.encode())
    return _COMMENTS[path.suffix].format(text).encode()


def _is_replaceable(path: Path) -> bool:
    content = path.read_bytes()
    if path.suffix != ".wasm":
        # Git may have changed the line ends.
        content = content.replace(b"\r\n", b"\n")
    body = content[: -len(_seal(path, b""))]
    return not content or content == body + _seal(path, body)
