"""run.json: which run a folder holds."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from prunery.runs.folder import RunFolder, damaged, read_versioned, write_versioned
from prunery.runs.settings.run import PATHS, RunSettings
from prunery.runs.settings.schema import flag
from prunery.runs.settings.yaml_file import read_yaml
from prunery_runtime.errors import PruneryError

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
        if (recipe := values.get(like.chosen_by)) != like.name:
            raise other_settings(folder, [f"{flag(like.chosen_by)} was {recipe}, now {like.name}"])
        blank = replace(like, given={}, fixed={}, **{n: s.default for n, s in declared.items()})
        return blank.fixing(**{n: declared[n].parse(values[n]) for n in values if n in declared})


def names_given(settings: RunSettings) -> list[str]:
    return sorted(settings.given.keys() & {*settings.binding(), *PATHS})


def other_settings(folder: RunFolder, differences: list[str]) -> PruneryError:
    return PruneryError(
        f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
        "Repeat its settings to resume it, or choose another --out."
    )
