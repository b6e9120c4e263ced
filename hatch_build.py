"""Tells installers where prunery-runtime is. No index has it, so it is named by its place."""

import subprocess
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

RUNTIME = "prunery-runtime"


class AddRuntime(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        from_sdist = (root / "PKG-INFO").exists()
        where = f"=={metadata['version']}" if from_sdist else f" @ {runtime_url(root)}"
        metadata["dependencies"] = [RUNTIME + where, *self.config["requires"]]


class ReplaceRuntime(BuildHookInterface):
    """For the two builds that must not name a place. A metadata hook is not told which it is."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            instead = [f"{RUNTIME}=={self.metadata.version}"]
        elif version == "editable":
            # All of src/ is on the path, and an installed copy of the runtime would hide it.
            runtime = tomllib.loads(Path(self.root, "runtime/pyproject.toml").read_text("utf-8"))
            instead = runtime["project"]["dependencies"]
        else:
            return
        required = self.metadata.core.dependencies
        required[:] = [each for each in required if not each.startswith(RUNTIME)] + instead


def runtime_url(root: Path) -> str:
    """pip deletes its own clone of a git URL, but `pip freeze` and its cache keep this address."""
    cloned_by_pip = any(part.startswith("pip-") for part in root.parts[-2:])
    if cloned_by_pip and (root / ".git").exists():
        # pip before 24.1 refuses a requirement whose URL has no host.
        origin = git(root, "remote", "get-url", "origin").replace("file:///", "file://localhost/")
        url = urlsplit(origin)
        holds_secret = url.password or (url.username and url.scheme != "ssh")
        if url.netloc and not holds_secret:
            return f"git+{origin}@{git(root, 'rev-parse', 'HEAD')}#subdirectory=runtime"
    return (root / "runtime").as_uri()


def git(root: Path, *words: str) -> str:
    return subprocess.check_output(["git", *words], cwd=root, text=True).strip()
