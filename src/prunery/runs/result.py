"""result.json: every figure of a finished run. docs/formats.md says what each one means."""

import re
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, NotRequired, Self, TypedDict, cast

from prunery.runs.limits import Limits
from prunery.runs.review import ReviewCounts

# The name of the candidate that is the dense model as it came.
UNPRUNED = "whole"
# How the names of a descent's stages begin. They seed its epochs and name its files, so they stay.
STEP = "leg-"
# Keys of `quantization` in earlier runs.
_RENAMED = {"fine": "weights_16bit", "wide": "in_float32"}


def metric(unlabelled: bool | None) -> str:
    """Without labels, every accuracy here is agreement with the dense model, and is called so."""
    return "agreement" if unlabelled else "accuracy"


def stage_label(name: str) -> str:
    """What progress lines and reports call a stage, its phase or its candidate."""
    return "unpruned" if name == UNPRUNED else name.replace(STEP, "step-")


def score_words(percent: float, unlabelled: bool | None) -> str:
    return f"has {percent:.2f}% agreement" if unlabelled else f"scores {percent:.2f}%"


def published(figures: dict[str, Any]) -> dict[str, Any]:
    """With the keys that users read."""
    return _reworded(figures, "accuracy", metric(figures.get("unlabelled")))


def unpublished(figures: dict[str, Any]) -> dict[str, Any]:
    return _reworded(figures, metric(figures.get("unlabelled")), "accuracy")


def _reworded(figures: Any, old: str, new: str) -> Any:
    if isinstance(figures, list):
        return [_reworded(each, old, new) for each in figures]
    if not isinstance(figures, dict):
        return figures
    # Narrow, since some keys are the names of the user's layers.
    word = re.compile(f"((^|(?<=val_)|(?<=test_)){old}$)|^{old}(?=_on_the_rest)")
    return {word.sub(new, key): _reworded(each, old, new) for key, each in figures.items()}


class ClassRow(TypedDict):
    name: str
    images: int
    correct: int
    # With a dense model: `lost` counts the images that only it gets right, `gained` the reverse.
    dense_correct: NotRequired[int]
    lost: NotRequired[int]
    gained: NotRequired[int]


class Layer(TypedDict):
    name: str
    weights: int
    nonzero: int


class DenseStart(TypedDict):
    digest: str | None
    verified: bool


class BoardFigures(TypedDict):
    """The instructions and the time are estimates, for a picture of the model's own size."""

    ram_bytes: int
    flash_bytes: int
    board_instructions: int
    board_ms: float


class Measured(TypedDict):
    """A model file that a run might deliver. Drops are counted on the validation images."""

    file_bytes: int
    latency_ms: float
    val_accuracy: float
    drop: float
    drop_error: float
    class_drop: float
    # For a board. `latency_ms` is then the estimate for that board.
    ram_bytes: NotRequired[int]
    flash_bytes: NotRequired[int]
    # Why it cannot be delivered, whatever its figures.
    fault: NotRequired[str]


class Candidate(Measured):
    """A model that a search measured."""

    name: str
    # False in mid-training, before the falling rate has won accuracy back.
    settled: bool
    # The share of the dense model's cost: of the goal's, or else of the weights or filters.
    cost_kept: float
    sparsity: float
    # The same as `drop`, which in some older runs is an estimate.
    counted_drop: float
    # With an accuracy budget.
    fits: NotRequired[bool]
    # With no goal: its name again, and the value of the setting that is searched.
    stage: NotRequired[str]
    amount: NotRequired[float]
    # In `fit`: its net and picture, the candidate that it was cut from, and how far below the
    # baseline's cost it aimed. `val_loss` ranks models more surely than a count does, and `margin`
    # is the points by which it should clear the least accuracy, lest luck have chosen it.
    arch: NotRequired[str]
    side: NotRequired[int]
    parent: NotRequired[str | None]
    level: NotRequired[float]
    val_loss: NotRequired[float]
    margin: NotRequired[float]


class Search(TypedDict):
    """What is stored of a search with no goal."""

    setting: str
    max_drop: float | None
    max_class_drop: float | None
    trials: list[Candidate]
    chosen: float | None
    stage: str


class Goal(TypedDict):
    """What is stored of a search with a goal."""

    name: str
    max_drop: float | None
    max_class_drop: float | None
    max_ms: float | None
    max_size: int | None
    min_accuracy: NotRequired[float | None]
    max_ram: NotRequired[int | None]
    max_flash: NotRequired[int | None]
    board: NotRequired[str | None]
    val_images: int
    points: list[Candidate]
    # The stages that led to the delivered model, which is the last. None of them if it is dense.
    stages: list[str]


def search_record(setting: str, limits: Limits, trials: list[Candidate], stage: str) -> Search:
    return {
        "setting": setting,
        "max_drop": limits.max_drop,
        "max_class_drop": limits.max_class_drop,
        "trials": trials,
        "chosen": next((each["amount"] for each in trials if each["name"] == stage), None),
        "stage": stage,
    }


def goal_record(
    name: str, limits: Limits, val_images: int, points: list[Candidate], stages: list[str]
) -> Goal:
    found = {"val_images": val_images, "points": points, "stages": stages}
    return cast(Goal, {"name": name, **limits._asdict(), **found})


def delivered_candidate(candidates: list[Candidate], stage: str) -> Candidate | None:
    name = UNPRUNED if stage == "dense" else stage
    return next((each for each in candidates if each["name"] == name), None)


def stages_to(stage: str, goal: Goal | None) -> set[str]:
    """The stages whose training is in the model that `stage` ends."""
    return {"dense", stage, *(goal["stages"] if goal else ())}


class KeptFilters(TypedDict):
    asked: float
    achieved: float
    left_whole: dict[str, str]


class Copies(TypedDict):
    test_in_train: int
    val_in_train: int
    test_in_val: int
    val_images: int
    example: str | None
    accuracy_on_the_rest: float | None


class PictureCheck(TypedDict, total=False):
    pictures: int
    originals: bool
    error: str
    differing: int
    counted_right: int
    served_right: int
    example: str
    cause: str


class Quantization(TypedDict):
    number: str
    val_images: int
    float_val_accuracy: float
    int16_val_accuracy: float
    float_test_accuracy: float
    logit_error: float
    weights_16bit: list[str]
    in_float32: list[str]


class Sureness(TypedDict):
    """The file's confidence, and how it holds up. Calibration errors are in points."""

    temperature: float
    threshold: float
    least_spread: float
    sure_test_images: int
    sure_test_accuracy: float | None
    unsure_test_accuracy: float | None
    calibration_error_before: NotRequired[float]
    calibration_error: NotRequired[float]


class Verdict(TypedDict):
    level: str
    headline: str
    reasons: list[str]


class NextStep(TypedDict):
    text: str
    command: str | None


class Fit(TypedDict):
    minutes: float
    # Whether Ctrl-C ended the search.
    stopped: bool
    # Then the least accuracy is the baseline's.
    against_baseline: bool
    # Photos that a teacher labelled.
    taught_images: int


class JobFacts(TypedDict, total=False):
    """The fields of a Result that a job or its recipe gives."""

    recipe: str | None
    criterion: str
    dense_start: DenseStart
    dense_val_accuracy: float
    val_was_seen: bool
    search: Search
    goal: Goal
    filters: KeptFilters
    arch: str
    start_may_know_test: bool
    given_nonzero_weights: None
    fit: Fit


@dataclass(kw_only=True)
class Result:
    """A field with a default is one that some runs lack. While it is None, so does the file."""

    prunery_version: str
    command: str
    arch: str
    dataset: str
    seed: int
    classes: list[str]
    input_shape: list[int]
    preprocess: dict[str, Any] | None
    train_images: int
    unlabelled: bool | None = None
    weights_digest: str
    recipe: str | None
    criterion: str | None = None
    dense_start: DenseStart | None = None
    dense_val_accuracy: float | None = None
    val_was_seen: bool | None = None
    search: Search | None = None
    goal: Goal | None = None
    filters: KeptFilters | None = None
    fit: Fit | None = None
    experiment: bool | None = None
    stage: str
    epochs: dict[str, int]
    train_seconds: float
    device: str
    precision: str
    data_notes: list[str] | None = None
    macs: int
    dense_macs: int
    file_bytes: int
    ignores_input: bool
    dense_bytes: int
    given_bytes: int | None = None
    prunable_weights: int
    given_nonzero_weights: int | None = None
    nonzero_weights: int
    sparsity: float
    layers: list[Layer]
    start_may_know_test: bool | None = None
    logit_error: float
    quantization: Quantization | None = None
    quantization_error: str | None = None
    confidence: Sureness | None = None
    test_images: int
    test_accuracy: float
    dense_test_accuracy: float | None
    val_accuracy: float
    at_chance: bool
    collapsed: bool | None = None
    by_class: list[ClassRow]
    val_by_class: list[ClassRow] | None = None
    copies: Copies | None = None
    picture_check: PictureCheck | None = None
    review: ReviewCounts | None = None
    latency_ms: dict[str, float]
    speedup: float
    speedup_intervals: dict[str, list[float]] | None = None
    speedup_over_int8: float | None = None
    int8_test_accuracy: float | None = None
    int8_file_bytes: int | None = None
    int8_error: str | None = None
    baseline_number: str | None = None
    baseline_test_accuracy: float | None = None
    baseline_file_bytes: int | None = None
    baseline_latency_ms: float | None = None
    balanced_accuracy: float | None = None
    ram_bytes: int | None = None
    flash_bytes: int | None = None
    board_instructions: int | None = None
    board_ms: float | None = None
    processor: str
    isa: str
    verdict: Verdict
    next_step: NextStep | None = None
    failure: str | None = None

    @property
    def metric(self) -> str:
        return metric(self.unlabelled)

    @property
    def has_dense_model(self) -> bool:
        """Otherwise the delivered model is the dense one."""
        compared = self.dense_test_accuracy is not None
        return compared or self.dense_macs != self.macs or self.quantization is not None

    @property
    def bytes_before(self) -> int:
        return self.given_bytes or self.dense_bytes

    @property
    def limits(self) -> Limits:
        return Limits.of(self.goal or self.search or {})

    @property
    def candidates(self) -> list[Candidate]:
        """Those of either kind of search, with what older runs did not store filled in."""
        if self.search:
            older = {"settled": True, "drop_error": 0.0}
            trials = self.search["trials"]
            return [cast(Candidate, {**older, "name": each["stage"], **each}) for each in trials]
        points = self.goal["points"] if self.goal else []
        return [each | {"drop": each.get("counted_drop", each["drop"])} for each in points]

    @property
    def found_nothing(self) -> bool:
        """Whether an accuracy budget left only the dense model."""
        return bool(self.limits.on_accuracy) and self.stage == "dense"

    @classmethod
    def required(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.default is MISSING]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        if facts := stored.get("quantization"):
            stored = stored | {"quantization": {_RENAMED.get(k, k): v for k, v in facts.items()}}
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def as_dict(self) -> dict[str, Any]:
        required = self.required()
        return published({n: v for n, v in asdict(self).items() if v is not None or n in required})
