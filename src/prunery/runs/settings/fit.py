"""The settings of `fit`."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from prunery.runs.boards import BoardName
from prunery.runs.settings.run import RunSettings, Start
from prunery.runs.settings.schema import BYTES, Setting, parse_values, setting
from prunery_runtime.errors import PruneryError

# The side at which photos are kept, and so the largest that a model may take.
STORED_SIDE = 224
_MINUTES, _MINUTES_FROM_A_RUN = 10, 4
# In the order of the help. The other settings of a run are not the user's to choose here.
_OFFERED = """dataset max_ms max_size min_accuracy board max_ram max_flash minutes from_run arch
image_size unlabelled val augment balanced seed device tensorboard wandb""".split()


@dataclass(frozen=True)
class FitSettings(RunSettings):
    command = "fit"
    chosen_by = name = ""
    positional = ("dataset",)

    # Every net of `fit` is a depthwise one.
    start: Start = field(default=Start(has_depthwise=True), compare=False, repr=False)

    dataset: str = setting(None, "a folder for each class, or a CSV of labels", binding=False)
    max_ms: float | None = setting(
        None, "milliseconds for a photo, here or on the board", "(0, inf)"
    )
    max_size: int | None = setting(None, "largest model file, such as 300KB", BYTES)
    min_accuracy: float | None = setting(
        None,
        "percent that it must score (default: the baseline's, with no other limit)",
        "(1, 100]",
    )
    board: BoardName | None = setting(None, "a microcontroller to fit")
    max_ram: int | None = setting(None, "a board's RAM for the model, such as 128KB", BYTES)
    max_flash: int | None = setting(None, "a board's flash for the model, such as 256KB", BYTES)
    minutes: float = setting(
        None,
        f"how long to take in all (default: {_MINUTES}; {_MINUTES_FROM_A_RUN} with --from)",
        "(0, 100000]",
        binding=False,
    )
    from_run: str | None = setting(None, "an earlier run of `fit`, to build on", binding=False)
    arch: str = setting("", "only the nets whose names hold one of these words, such as v4,large")
    image_size: int | None = setting(None, "only this side of picture", f"[32, {STORED_SIDE}]")
    unlabelled: str | None = setting(None, "a folder of more photos, for a teacher to label")
    augment: bool = setting(True, "crop and mirror the training photos")
    quantize: Literal["none", "int16"] = "int16"

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        every = super().declared()
        return {name: every[name] for name in _OFFERED}

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """A request, from flags, YAML or keywords."""
        if isinstance(words := values.get("arch"), list | tuple):
            values = values | {"arch": ",".join(map(str, words))}
        return cls.request(parse_values(values, cls.declared()), typed=frozenset())

    def check(self) -> None:
        if not self.dataset:
            raise PruneryError("Give the photos: a folder that has a folder for each class.")

    @property
    def paths(self) -> tuple[str, ...]:
        return "dataset", "from_run", "unlabelled"

    def defaults(self) -> dict[str, Any]:
        return {"minutes": _MINUTES_FROM_A_RUN if self.from_run else _MINUTES}
