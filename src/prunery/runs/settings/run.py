"""The settings that `train` and `prune` share."""

import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from prunery.runs.settings.schema import Settings, setting
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import is_onnx

PATHS = ("dataset", "weights", "pretrained_weights")
# What an ONNX file may leave unsaid. Every command that takes one takes these.
ONNX_SETTINGS = ("pixels", "mean", "std", "classes", "image_size")
FINE_TUNING_BATCH = 32
# BatchNorm undoes much of what a step does to the features. Other nets take less.
_FINE_TUNING_RATE, _UNSTEADIED_RATE, _NEW_ADAMW_RATE = 3e-4, 1e-4, 1e-3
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
class RunSettings(Settings):
    command: ClassVar[str]

    start: Start = field(default=Start(), compare=False, repr=False)
    # Whether the values are those of a run that has begun, which no default may change.
    recorded: bool = field(default=False, compare=False, repr=False)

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
    tensorboard: bool = setting(True, "write curves for TensorBoard", binding=False)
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

    def binding(self) -> dict[str, Any]:
        return super().binding() | {"arch": self.model_name}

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
        asks_for_sgd = (rate or 0) >= _LEAST_RATE_MEANT_FOR_SGD or "momentum" in self.given
        return "adamw" if adamw and not asks_for_sgd else "sgd"

    def adamw_rate(self, batch_size: int, learnt: bool) -> float:
        if not learnt:
            return _NEW_ADAMW_RATE
        steadied = self.start.has_batch_norm and not self.start.has_attention
        rate = _FINE_TUNING_RATE if steadied else _UNSTEADIED_RATE
        return float(f"{rate * (batch_size / FINE_TUNING_BATCH) ** 0.5:.3g}")

    def unused(self) -> dict[str, str]:
        mixes, cuts = "mixup" in self.regularize, "cutout" in self.regularize
        return unless(mixes, "without --regularize mixup", "alpha_mixup") | unless(
            cuts, "without --regularize cutout", "n_holes_cutout", "length_cutout"
        )


def unless(used: object, reason: str, *names: str) -> dict[str, str]:
    """An entry of `unused` for each name, unless `used`."""
    return {} if used else dict.fromkeys(names, reason)
