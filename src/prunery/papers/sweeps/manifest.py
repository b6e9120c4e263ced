"""A sweep's record of what it asked for."""

from pathlib import Path
from typing import Any

from prunery.runs.folder import read_versioned, write_versioned


class Manifest:
    """Runs by key, from every grid that has used this folder, and why some of them failed."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "sweep.json"
        cure = "Delete it and run the sweep again: no finished run is lost."
        stored = read_versioned(self.path, cure=cure) if self.path.exists() else {}
        self.runs: dict[str, dict[str, Any]] = stored.get("runs", {})
        self.failures: dict[str, str] = stored.get("failures", {})

    def write(self) -> None:
        write_versioned(self.path, {"runs": self.runs, "failures": self.failures})
