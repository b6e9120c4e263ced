"""The settings that `train` and `prune` share, and how a run's settings are resolved."""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

from prunery.runs.settings.schema import Setting, declared_in, setting
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import is_onnx

PATHS = ("dataset", "weights", "pretrained_weights")
# What an ONNX file may leave unsaid. Every command that takes one takes these.
ONNX_SETTINGS = ("pixels", "mean", "std", "classes", "image_size")
FINE_TUNING_BATCH = 32
# BatchNorm undoes much of what a step does to the features. Other nets take less.
_FINE_TUNING_RATE, _RATE_WITHOUT_NORM, _NEW_ADAMW_RATE = 3e-4, 1e-4, 1e-3
# Nobody gives AdamW such a rate.
_LEAST_RATE_MEANT_FOR_SGD = 0.005


@dataclass(frozen=True)
class Start:
    """What a run's defaults depend on, once its model and data have been read."""

    # Whether the weights have been trained, on any task, and whether on the run's own.
    learnt: bool = False
    trained: bool = False
    has_attention: bool = False
    has_depthwise: bool = False
    has_batch_norm: bool = True
    # A transformer's, if it is small enough to leave whole.
    patch_embedding: str | None = None
    train_images: int | None = None

    @property
    def prunes_well_with_sgd(self) -> bool:
        """Others hold layers whose gradients differ too much in size for one rate."""
        return self.has_batch_norm and not (self.has_attention or self.has_depthwise)


@dataclass(frozen=True)
class RunSettings:
    """Made from what the user gave, as a request, in which some defaults are still None.

    That is enough to name the run and to read its model and data. `resolve` then fills in the
    rest, after which every field holds what its annotation says.
    """

    command: ClassVar[str]
    # The setting that chooses this class among the command's, and the value that does.
    chosen_by: ClassVar[str]
    name: ClassVar[str]
    # Those that the command line takes without a flag.
    positional: ClassVar[tuple[str, ...]] = ()

    # What the user asked for, with any settings that this class has no use for.
    given: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    # Those of them that came as flags or keywords. None in a sweep, which warns for all its runs.
    typed: frozenset[str] | None = field(default=None, compare=False, repr=False)
    # Other values that no default may change: those that the run recorded, or that a sweep set.
    fixed: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    start: Start = field(default=Start(), compare=False, repr=False)

    arch: str = setting(
        "resnet20",
        "FILE.onnx, hf:NAME, timm:NAME, torchvision:NAME, a built-in ResNet or module:factory",
    )
    # Paths do not bind a run, so that files may move; a digest of their contents does.
    dataset: str = setting(
        "cifar10",
        "an image folder, a CSV of labels, an .npz, "
        "or cifar10, cifar100, svhn, stl10, imagenet, fashion-sample",
        binding=False,
    )
    val: str | None = setting(None, "validation images that the model has not been trained on")
    val_from_test: bool = setting(False, "validate on half of the test images; test on the rest")
    weights: str | None = setting(
        None, "a model trained on the task: a state dict or a run folder", binding=False
    )
    pretrained: bool = setting(False, "start from the architecture's ImageNet weights")
    pretrained_weights: str | None = setting(
        None, "a local copy of the ImageNet weights; implies --pretrained", binding=False
    )
    small_stem: bool = setting(False, "make BaCP's changes to the stem for small images")
    rescale: bool = setting(None, "shrink a trained start's weights to suit SGD")
    image_size: int | tuple[int, int] | None = setting(
        None,
        "side of the model's input, or HEIGHTxWIDTH (default: the images' own, or 224)",
        "[1, 2048]",
    )
    mean: tuple[float, ...] | None = setting(None, "normalisation, on a scale of 0 to 1")
    std: tuple[float, ...] | None = setting(None, "normalisation, with --mean", "(0, inf)")
    pixels: Literal["0-255", "0-1", "signed", "imagenet", "caffe"] | None = setting(
        None, "how an ONNX file takes its pixels, in place of --mean and --std"
    )
    classes: tuple[str, ...] | None = setting(None, "class names in the classifier's order")
    subset: int | None = setting(None, "train on only this many images", "[2, inf)")
    balanced: bool = setting(False, "draw every class equally often")
    exclude: tuple[str, ...] = setting((), "layers to leave unpruned, as patterns like layer1.*")
    regularize: tuple[Literal["none", "mixup", "cutout"], ...] = setting(
        ("none",), "mixup, cutout or both"
    )
    alpha_mixup: float = setting(1.0, "mixup's Beta parameter", "(0, inf)")
    n_holes_cutout: int = setting(1, "cutout's holes in each image", "[0, 100]")
    length_cutout: int = setting(16, "side of a cutout hole", "[1, inf)")
    momentum: float = setting(0.9, "SGD momentum", "[0, 1)")
    seed: int = setting(0, "0 draws one, and records it", "[0, 4294967295]")
    quantize: Literal["none", "int16"] = setting("none", "quantise the model file")
    device: str = setting("auto", "cpu, cuda, cuda:N or auto", binding=False)
    precision: Literal["auto", "float32", "bf16"] = setting(
        "auto", "auto takes bf16 where it is the faster", binding=False
    )
    compile: bool = setting(False, "run the model through torch.compile", binding=False)
    cuda_graph: bool = setting(
        False, "replay each step as one CUDA graph (never yet run on a GPU)", binding=False
    )
    memory_limit: int = setting(
        512, "MiB of decoded photos to hold; larger folders stream", "[0, inf)", binding=False
    )
    tensorboard: bool = setting(True, "write curves if TensorBoard is installed", binding=False)
    wandb: str | None = setting(None, "a Weights & Biases project to log to", binding=False)

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise PruneryError("Give --mean and --std together.")
        if self.pixels and self.mean:
            raise PruneryError("Give --pixels, or --mean and --std, but not both.")
        if is_onnx(self.weights):
            raise PruneryError("An ONNX file holds the whole model. Give it as --arch.")
        if is_onnx(self.arch) and (self.pretrained or self.pretrained_weights or self.small_stem):
            raise PruneryError(
                "An ONNX file brings its own layers and weights. Leave out --pretrained, "
                "--pretrained-weights and --small-stem."
            )
        if self.val and self.val_from_test:
            raise PruneryError("Give --val or --val-from-test, not both.")
        names = [unicodedata.normalize("NFC", str(name)) for name in self.classes or ()]
        if len(set(names)) != len(names):
            raise PruneryError("--classes names a class twice.")
        if self.pretrained_weights:
            object.__setattr__(self, "pretrained", True)

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        return declared_in(cast(type, cls))

    @classmethod
    def request(cls, given: Mapping[str, Any], **fields: Any) -> Self:
        """From parsed values. Those that conflict are refused."""
        request = cls(given, **{n: given[n] for n in given if n in cls.declared()}, **fields)
        request.check()
        return request

    def fixing(self, **values: Any) -> Self:
        return replace(self, fixed={**self.fixed, **values}, **values)

    def resolve(self, start: Start) -> Self:
        request = replace(self, start=start)
        return replace(request, **{n: v for n, v in request.defaults().items() if not self.has(n)})

    def has(self, name: str) -> bool:
        """Whether the setting's value is given or fixed, and not left to its default."""
        return name in self.given or name in self.fixed

    def defaults(self) -> dict[str, Any]:
        """Those that depend on the start or on other settings, which may still be None here."""
        # Its weights are the smallest, so it would be stripped first, and all else depends on it.
        return {"exclude": (layer,)} if (layer := self.start.patch_embedding) else {}

    def default_of(self, name: str) -> Any:
        return self.defaults().get(name, self.declared()[name].default)

    def check(self) -> None:
        """Refuse settings that conflict."""

    def as_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.declared()}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    def binding(self) -> dict[str, Any]:
        """The settings that decide a run's result."""
        values = self.as_dict() | {"arch": self.model_name}
        return {name: value for name, value in values.items() if self.declared()[name].binding}

    @property
    def paths(self) -> tuple[str, ...]:
        """The settings that name files."""
        return (*PATHS, "arch") if is_onnx(self.arch) else PATHS

    @property
    def model_name(self) -> str:
        return Path(self.arch).name if is_onnx(self.arch) else self.arch

    @property
    def starts_trained(self) -> bool:
        return bool(self.weights) or is_onnx(self.arch) or self.start.trained

    @property
    def starts_learnt(self) -> bool:
        """Whether the start knows anything, of this task or another."""
        return self.pretrained or self.starts_trained or self.start.learnt

    @property
    def removes_filters(self) -> bool:
        return False

    @property
    def val_wanted(self) -> int:
        """How many validation images the run's choices call for."""
        return 0

    @property
    def mixup_alpha(self) -> float | None:
        return self.alpha_mixup if "mixup" in self.regularize else None

    @property
    def cutout_holes(self) -> int:
        return self.n_holes_cutout if "cutout" in self.regularize else 0

    def optimizer_for(self, rate: float | None, adamw: bool) -> Literal["sgd", "adamw"]:
        """The default for a stage, given the user's `rate` and whether AdamW suits it."""
        if self.start.has_attention:
            return "adamw"
        asks_for_sgd = (rate or 0) >= _LEAST_RATE_MEANT_FOR_SGD or self.has("momentum")
        return "adamw" if adamw and not asks_for_sgd else "sgd"

    def adamw_rate(self, batch_size: int, learnt: bool) -> float:
        if not learnt:
            return _NEW_ADAMW_RATE
        has_norm = self.start.has_batch_norm and not self.start.has_attention
        rate = _FINE_TUNING_RATE if has_norm else _RATE_WITHOUT_NORM
        return float(f"{rate * (batch_size / FINE_TUNING_BATCH) ** 0.5:.3g}")

    def unused(self) -> dict[str, str]:
        """The settings that have no effect as the others stand, each with the reason."""
        mixes, cuts = "mixup" in self.regularize, "cutout" in self.regularize
        return unless(mixes, "without --regularize mixup", "alpha_mixup") | unless(
            cuts, "without --regularize cutout", "n_holes_cutout", "length_cutout"
        )


def unless(used: object, reason: str, *names: str) -> dict[str, str]:
    """An entry of `unused` for each name, unless `used`."""
    return {} if used else dict.fromkeys(names, reason)


def removed_count(total: int, fraction: float) -> int:
    """floor(total * fraction) as on paper: in binary, 10 * (1 - 0.9) falls just short of 1."""
    return math.floor(round(total * fraction, 6))
