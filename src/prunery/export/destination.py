"""What `export` and `quantize` may write, and where. They replace only a file whose loss costs
nothing: an empty one, the same bytes, or an export that its seal shows nobody has edited."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from prunery.export.portable.wasm_export import custom_section
from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import PruneryError

if TYPE_CHECKING:
    from onnx import ModelProto

# Each of these promises a reader some format. Any other name is the user's affair.
_FORMATS = (
    ".onnx .pt2 .pt .pth .prunery .safetensors .tflite .lite .mlmodel .mlpackage .keras .h5 .pb "
    ".pte .ptl .ckpt .engine .trt .plan .xml .ort .gguf .npz .pkl .wasm .c .h .js .json"
).split()
_COMMENTS = {".c": "/* {} */\n", ".h": "/* {} */\n", ".html": "<!-- {} -->\n"}
_COMMENTS |= dict.fromkeys((".js", ".mjs", ".ino"), "// {}\n")
_COMMENTS |= dict.fromkeys((".properties", ".txt", ".yml"), "# {}\n")
# A zip archive with no comment ends in that comment's length.
_NO_ZIP_COMMENT = bytes(2)
# The seal takes the place of these.
_ENDINGS = {".pt2": _NO_ZIP_COMMENT, ".json": b"\n}\n"}


def check_name(out: Path, suffixes: tuple[str, ...], advice: str) -> None:
    if out.suffix.lower() in {*_FORMATS} - {*suffixes}:
        raise PruneryError(f"--out {out} names another format. {advice}")


def write_output(path: Path, content: bytes, kind: str) -> int:
    """`kind` is the usual suffix of the content's format. Returns the file's size."""
    content = _sealed(content, kind)
    check_replaceable(path, kind, content)
    write_atomically(path, content)
    return len(content)


def write_files(folder: Path, files: Mapping[str, bytes]) -> dict[str, int]:
    """All of them or, if one would replace somebody's work, none. Returns their sizes."""
    for path in (folder / name for name in files):
        check_replaceable(path, path.suffix)
    return {name: write_output(folder / name, files[name], Path(name).suffix) for name in files}


def check_replaceable(path: Path, kind: str, content: bytes = b"") -> None:
    if not path.exists():
        nearest = next(each for each in path.absolute().parents if os.path.lexists(each))
        if not nearest.is_dir():
            raise PruneryError(
                f"{nearest} is not a folder. Nothing was written: move it away, or choose another "
                "--out."
            )
        return
    if path.is_file() and ((found := path.read_bytes()) in (b"", content) or _intact(found, kind)):
        return
    raise PruneryError(
        f"{path} exists, and is not what this command wrote, or has been edited since. Nothing was "
        "written: move it away, or choose another --out."
    )


def exported_bytes(model: "ModelProto") -> int:
    return model.ByteSize() + len(_seal(b"", ".onnx"))


def _sealed(content: bytes, kind: str) -> bytes:
    if kind == ".prunery":
        # A model file may be a run's only copy, so it gets no seal.
        return content
    body = content.removesuffix(_ENDINGS.get(kind, b""))
    return body + _seal(body, kind)


def _seal(body: bytes, kind: str) -> bytes:
    """An ending that the format's readers pass over."""
    text = f"Exported by prunery, CRC-32 {zlib.crc32(body):08x}"
    if kind == ".wasm":
        return custom_section("seal", text.encode())
    if kind == ".pt2":
        return len(text).to_bytes(len(_NO_ZIP_COMMENT), "little") + text.encode()
    if kind == ".json":
        return f',\n  "seal": "{text}"\n}}\n'.encode()
    if kind == ".onnx":
        # Here, since the C export works without it.
        import onnx

        # Protobuf merges messages that follow each other.
        entry = onnx.StringStringEntryProto(key="seal", value=json.dumps(text))
        return onnx.ModelProto(metadata_props=[entry]).SerializeToString()
    return _COMMENTS[kind].format(text).encode()


def _intact(content: bytes, kind: str) -> bool:
    if kind == ".prunery":
        return False
    if kind in (*_COMMENTS, ".json"):
        # Git may have changed the line ends.
        content = content.replace(b"\r\n", b"\n")
    body = content[: -len(_seal(b"", kind))]
    return content == body + _seal(body, kind)
