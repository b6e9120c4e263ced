"""Which run a folder holds (run.json), and which run a request means."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from prunery.runs.folder import RunFolder, damaged, read_versioned, write_versioned
from prunery.runs.settings.run import RunSettings
from prunery.runs.settings.schema import flag
from prunery.runs.settings.yaml_file import read_yaml
from prunery.terminal import say
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import user_path

S = TypeVar("S", bound=RunSettings)
_KINDS: dict[str, Any] = {"command": str, "seed": int, "settings": dict | None, "notes": list}
_KINDS |= {"given": list | None, "digests": dict, "model_digests": dict}


@dataclass
class Record:
    """The defaults stand for what the first release did not write."""

    command: str
    seed: int
    digests: dict[str, str | None]
    settings: dict[str, Any] | None = None
    # The settings that the user gave. The others were defaults.
    given: list[str] | None = None
    out_of_memory: bool = False
    model_digests: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, settings: RunSettings, digests: dict[str, str | None]) -> Self:
        given = names_given(settings)
        return cls(settings.command, settings.seed, digests, settings.as_dict(), given)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        cure = folder.cure_for_record
        if not folder.identity.exists():
            raise PruneryError(f"{folder.identity} is lost. {cure}")
        stored = read_versioned(folder.identity, "command", "seed", "digests", cure=cure)
        if not all(isinstance(stored[name], _KINDS[name]) for name in stored.keys() & _KINDS):
            raise damaged(folder.identity, cure)
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def write(self, folder: RunFolder) -> None:
        write_versioned(folder.identity, asdict(self))

    def values(self, folder: RunFolder) -> dict[str, Any]:
        """The run's settings, unparsed."""
        if self.settings is not None:
            return self.settings
        values = read_yaml(folder.config) if folder.config.exists() else {}
        # Such a config.yaml ends with this setting. One that is cut short can be valid YAML.
        if not values.get("keep_epoch" if self.command == "prune" else "fixed_fraction"):
            raise PruneryError(
                f"{folder.config} is lost or cut short, and nothing else says which settings the "
                "run had. Put it back, or choose another --out."
            )
        return values

    def recorded_request(self, folder: RunFolder, like: S) -> S:
        """With every recorded value fixed. Refuses a run of another command or recipe."""
        if self.command != like.command:
            raise PruneryError(f"{folder.path} holds a `{self.command}` run. Choose another --out.")
        values, declared = self.values(folder), like.declared()
        if (recipe := values.get(like.chosen_by, "")) != like.name:
            raise other_settings(folder, [f"{flag(like.chosen_by)} was {recipe}, now {like.name}"])
        blank = replace(like, given={}, fixed={}, **{n: s.default for n, s in declared.items()})
        return blank.fixing(**{n: declared[n].parse(values[n]) for n in values if n in declared})


def names_given(settings: RunSettings) -> list[str]:
    return sorted(settings.given.keys() & {*settings.binding(), *settings.paths})


def other_settings(folder: RunFolder, differences: list[str]) -> PruneryError:
    return PruneryError(
        f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
        "Repeat its settings to resume it, or choose another --out."
    )


def with_absolute_paths(request: S) -> S:
    """So that config.yaml repeats the run from any folder."""
    paths = {name: user_path(path) for name in request.paths if (path := getattr(request, name))}
    return request.fixing(**{n: str(path.resolve()) for n, path in paths.items() if path.exists()})


def run_name(request: RunSettings, *also: object) -> str:
    """A readable name, with a hash of what was given and of `also`. No default has a part in it."""
    values = {name: getattr(request, name) for name in names_given(request)}
    text = json.dumps([request.command, values, also], sort_keys=True)
    words = [
        "arch" in values and request.model_name,
        Path(values.get("dataset", "")).stem,
        request.name if request.chosen_by in values and request.name != "none" else request.command,
        *(values.get(name) for name in ("goal", "sparsity", "keep")),
    ]
    readable = re.sub(r"[^\w.]+", "-", "-".join(str(word) for word in words if word))
    return f"{readable[:80].strip('-.')}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def as_recorded(request: S, folder: RunFolder) -> S:
    """If the request repeats the folder's run, what it leaves to the defaults stays as it was."""
    # Whatever is wrong with the folder, or differs from it, is named when it is claimed.
    with suppress(PruneryError, OSError):
        record = Record.read(folder)
        recorded = record.recorded_request(folder, request)
        was, now = recorded.binding(), request.fixing(seed=request.seed or record.seed).binding()
        leaves_out = set(record.given or ()) - request.given.keys()
        changes = [name for name in now if request.has(name) and now[name] != was[name]]
        if folder.holds_training and not leaves_out and not changes:
            if record.given is None:
                say(f"Settings that were not given are taken from {folder.config}.")
            left = [name for name in was if recorded.has(name) and not request.has(name)]
            return request.fixing(**{name: recorded.fixed[name] for name in left})
    return request
