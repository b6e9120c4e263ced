"""What tells one image from another, wherever it lies and whatever size it is used at."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np


def mark(image: Any) -> str:
    """The start of the SHA-256 of a file, or of pixels. A JPEG's pixels depend on the decoder."""
    if isinstance(image, str | Path):
        image = Path(image).read_bytes()
    content = image if isinstance(image, bytes) else np.asarray(image).tobytes()
    return hashlib.sha256(content).hexdigest()[:16]
