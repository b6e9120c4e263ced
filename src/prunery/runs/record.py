"""run.json: which run a folder holds."""

import warnings
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self, TypeVar

from prunery.runs.folder import RunFolder, damaged, read_versioned, write_versioned
from prunery.runs.settings import first_release
from prunery.runs.settings.run import PATHS, RunSettings
from prunery.runs.settings.schema import parse_values
from prunery.runs.settings.yaml_file import read_yaml
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some

S = TypeVar("S", bound=RunSettings)
_KINDS: dict[str, Any] = {"command": str, "seed": int, "settings": dict | None, "notes": list}
_KINDS |= {"digests": dict, "model_digests": dict}


@dataclass
class Record:
    """The defaults stand for what the first release did not write."""

    command: str
    seed: int
    digests: dict[str, str | None]
    settings: dict[str, Any] | None = None
    # The settings that the user gave. The others were defaults.
    given: list[str] | None = None
    # Whether the run was checked against the user's own model, and from picture to label.
    checked: bool = False
    out_of_memory: bool = False
    model_digests: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, settings: RunSettings, digests: dict[str, str | None]) -> Self:
        values, given = settings.as_dict(), names_given(settings)
        return cls(settings.command, settings.seed, digests, values, given, checked=True)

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
        # A cut file can be valid YAML.
        if not values.keys() >= first_release.NAMES.get(self.command, set()):
            raise PruneryError(
                f"{folder.config} is lost or cut short, and nothing else says which settings the "
                "run had. Put it back, or choose another --out."
            )
        return values

    def recorded_settings(self, folder: RunFolder, like: S) -> S:
        """Refuses a run of another command or recipe than `like`."""
        if self.command != like.command:
            raise PruneryError(f"{folder.path} holds a `{self.command}` run. Choose another --out.")
        values, recipe = self.values(folder), like.as_dict().get("recipe")
        if values.get("recipe") != recipe:
            raise other_settings(folder, [f"--recipe was {values.get('recipe')}, now {recipe}"])
        own = {name: values[name] for name in values if name in like.declared()}
        return like.resolve(parse_values(own, like.declared()))


def names_given(settings: RunSettings) -> list[str]:
    return sorted(settings.given.keys() & {*settings.binding(), *PATHS})


def other_settings(folder: RunFolder, differences: list[str]) -> PruneryError:
    return PruneryError(
        f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
        "Repeat its settings to resume it, or choose another --out."
    )


def warn_if_unchecked(*folders: RunFolder) -> None:
    unchecked = [each.path for each in folders if each.finished and _is_unchecked(each)]
    if unchecked:
        warnings.warn(
            f"{name_some(unchecked, 3)}: made by an earlier prunery, which did not check a run "
            "against the original model or from picture to label, so its model or its figures may "
            "be wrong. Test the model on your own pictures, or run again with another --out.",
            PruneryWarning,
            stacklevel=2,
        )


def _is_unchecked(folder: RunFolder) -> bool:
    """A record that cannot be read gets a message of its own."""
    try:
        return not Record.read(folder).checked
    except (PruneryError, OSError):
        return False
