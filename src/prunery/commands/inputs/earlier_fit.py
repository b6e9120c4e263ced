"""What `fit --from` takes over from an earlier run."""

from dataclasses import dataclass

from prunery.compress.fit.building import BASELINE_STAGE, start_of
from prunery.compress.fit.levels import SURE_LEVEL
from prunery.compress.fit.starts import BASELINE, BASELINE_ARCH, SMALL_ARCH, Start
from prunery.data.history import History
from prunery.data.split_record import read_split
from prunery.importers.models.weights import State, read_state, state_digest
from prunery.runs.folder import RunFolder
from prunery.runs.limits import Limits
from prunery.runs.record import Record
from prunery.runs.result import delivered_candidate
from prunery_runtime.errors import PruneryError


@dataclass(frozen=True)
class EarlierFit:
    """`backbones` are its baseline and its tuned net, by architecture. `training` has the
    settings that suit its photos."""

    history: History
    classes: list[str]
    limits: Limits
    start: Start
    level: float
    backbones: dict[str, State]
    training: dict[str, bool]

    @property
    def digest(self) -> str:
        """Of its baseline, which stays the same when that run is given more minutes."""
        return state_digest(self.backbones[BASELINE_ARCH])


def read_earlier_fit(path: str) -> EarlierFit:
    folder = RunFolder(path)
    result = folder.read_result()
    if not (result.fit and result.goal):
        raise PruneryError(
            f"--from takes a run of `fit`, and {path} is one of `{result.command}`. To build on "
            "that, give it to `prunery train` as --weights or --pretrained-weights."
        )
    delivered = delivered_candidate(result.candidates, result.stage)
    if not (delivered and (history := read_split(folder))):
        raise PruneryError(f"{folder.split} is lost, and only it says which photos are held out.")
    start, stages = start_of(delivered), {BASELINE_ARCH: BASELINE_STAGE}
    if start == BASELINE:
        start = start._replace(arch=SMALL_ARCH)
    else:
        stages[start.arch] = start.name
    limits = (
        result.limits._replace(min_accuracy=None)
        if result.fit["against_baseline"]
        else result.limits
    )
    backbones = {arch: read_state(folder.stage_weights(stage)) for arch, stage in stages.items()}
    level = delivered.get("level", SURE_LEVEL)
    values = Record.read(folder).values(folder)
    training = {name: values[name] for name in ("augment", "balanced")}
    return EarlierFit(history, result.classes, limits, start, level, backbones, training)
