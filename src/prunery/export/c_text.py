"""Names, text, bytes and templates as C source."""

import re
from collections.abc import Sequence

import jinja2
import numpy as np

from prunery_runtime.errors import PruneryError

# In C++ and C23, stdint.h and limits.h define INT16_WIDTH and its like, as the header would.
_TAKEN_NAMES = (
    r"U?INT((_LEAST|_FAST)?(8|16|32|64)|PTR|MAX)?|U?(SHRT|LONG|LLONG|LONG_LONG)|[SUW]?CHAR"
    r"|BOOL|SIZE|WINT|PTRDIFF|SIG_ATOMIC"
)


def templates_of(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )


def check_prefix(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise PruneryError(
            f"--name {name!r} is not a C name: use ASCII letters, digits and _, a letter first."
        )
    if re.fullmatch(_TAKEN_NAMES, name.upper()):
        raise PruneryError(
            f"--name {name} would redefine the C library's {name.upper()}_WIDTH. Try model_{name}."
        )


def in_quotes(text: str) -> str:
    """Octal escapes have a fixed length, and leave no quote, backslash or trigraph."""
    escaped = re.sub(rb"[^\w .,()-]", lambda m: b"\\%03o" % m[0][0], text.encode(errors="replace"))
    return escaped.decode()


def listed(numbers: Sequence[int]) -> str:
    lines = (numbers[start : start + 16] for start in range(0, len(numbers), 16))
    return ",\n".join(",".join(map(str, line)) for line in lines)


def as_words(content: bytes) -> str:
    return listed(np.frombuffer(content + bytes(-len(content) % 4), "<u4").tolist())
