"""A page may be passed on, so it does not say where its maker keeps files."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

import yaml

from prunery.runs.folder import RunFolder
from prunery.runs.result import Result

HIDDEN = "…"


class HiddenPaths:
    """Shortens each absolute path that a run was given to its last name."""

    def __init__(self, folder: RunFolder, result: Result) -> None:
        config = folder.read_config()
        self._notes = re.findall(r"^#.*\n", config, re.MULTILINE)
        self._settings = {}
        with suppress(yaml.YAMLError, TypeError, ValueError):
            self._settings = dict(yaml.safe_load(config))
        self._words = shlex.split((result.next_step and result.next_step["command"]) or "")
        named = [*self._settings.values(), *self._words, result.arch, result.dataset]
        folders = {each for name in (*named, folder.path.resolve()) for each in _folders(str(name))}
        longest_first = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
        self._folders = re.compile(rf"(?<![\w.])(?:{longest_first or '(?!)'})(?=[/\\])")

    def text(self, text: str) -> str:
        return self._folders.sub(HIDDEN, text)

    @property
    def command(self) -> str:
        """Word by word, since quoting may break a path up."""
        return " ".join(word if word == "&&" else self._quoted(word) for word in self._words)

    def _quoted(self, word: str) -> str:
        return HIDDEN.join(part and shlex.quote(part) for part in self.text(word).split(HIDDEN))

    @property
    def config(self) -> str:
        shown = {n: self.text(v) if isinstance(v, str) else v for n, v in self._settings.items()}
        settings = yaml.safe_dump(shown, sort_keys=False, allow_unicode=True) if shown else ""
        return self.text("".join(self._notes)) + settings


def image_name(name: str) -> str:
    """A table may name images outside the dataset's folder."""
    path = PurePath(name)
    return os.path.join(HIDDEN, path.name) if path.anchor or ".." in path.parts else name


def _folders(name: str) -> Iterator[str]:
    """Those above the path in `name`, which may follow a prefix such as hf: or --flag=."""
    path = PurePath(re.sub(r"^[\w-]{2,}[:=]", "", name))
    if path.is_absolute():
        yield from map(str, path.parents[:-1])
