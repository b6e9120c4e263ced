"""Image classifiers from the Hugging Face Hub or a folder in its form. None of their code runs."""

import copy
import inspect
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from prunery.extras import import_extra
from prunery.importers.models import resnet
from prunery.importers.models.image_processor import (
    equivalent_preprocess,
    is_blue_first,
    normalisation,
)
from prunery.importers.models.key_names import State
from prunery.importers.models.working_copy import innermost
from prunery_runtime.errors import PruneryError, PruneryWarning
from prunery_runtime.images.preprocess import ImageShape, Preprocess
from prunery_runtime.paths import is_hugging_face, user_path

T = TypeVar("T")
# Left to itself, a config may name a kernel on the Hub for attention, which is code.
_OWN_CODE_ONLY: dict[str, Any] = {"trust_remote_code": False, "attn_implementation": "eager"}


@dataclass(frozen=True)
class Card:
    """What a model says of its pictures, if we can repeat its processor, and of its classes."""

    shape: ImageShape | None
    preprocess: Preprocess | None
    channels: int
    # Empty for a backbone. LABEL_0 and so on are not `named`, and become numbers.
    labels: tuple[str, ...]
    named: bool


def is_arch(arch: str) -> bool:
    """Whether this `--arch` is one of the library's. A built-in name comes before a folder's."""
    return arch not in resnet.NAMES and is_hugging_face(arch)


def read_config(arch: str) -> Any:
    """Refuses all but an image model that the library itself can run."""
    with _library(arch) as (library, source):
        stored = library.PreTrainedConfig.get_config_dict(source)[0]
        if "auto_map" in stored and not hasattr(library, (stored.get("architectures") or [""])[0]):
            raise PruneryError(
                f"{arch} brings code of its own, which prunery does not run. If you trust it, "
                "load it yourself and give the module to prunery.prune."
            )
        if stored.get("quantization_config"):
            raise PruneryError(
                f"{arch} is quantised already. Give the model that it was made from."
            )
        config = library.AutoConfig.from_pretrained(source, **_OWN_CODE_ONLY)
        if type(config) not in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise PruneryError(
                f"{arch} is a {config.model_type} model, which does not classify images. "
                "Give an image classifier, or a backbone such as ViT, DINOv2 or ResNet."
            )
        return config


def read_card(arch: str) -> Card:
    config = read_config(arch)
    channels = getattr(config, "num_channels", 3)
    shape, preprocess = _of_processor(equivalent_preprocess, arch, config) or (None, None)
    classifies = any("Classification" in name for name in config.architectures or ())
    if not (classifies or config.model_type == "timm_wrapper"):
        return Card(shape, preprocess, channels, (), False)
    if config.problem_type in ("multi_label_classification", "regression"):
        warnings.warn(
            f"{arch} was trained for {config.problem_type.replace('_', ' ')}, but prunery takes "
            "the highest score as an image's one class, and gives softmax probabilities.",
            PruneryWarning,
            1,
        )
    names = _label_names(config)
    numbers = tuple(map(str, range(config.num_labels)))
    return Card(shape, preprocess, channels, names or numbers, bool(names))


def module_labels(model: nn.Module) -> tuple[str, ...]:
    """Empty unless it is one of the library's, and names its classes."""
    config = _module_config(model)
    return _label_names(config) if config else ()


def module_preprocess(model: nn.Module) -> Preprocess | None:
    """The normalisation of the image processor that lies where the module was loaded from."""
    config = _module_config(model)
    if not (config and config.name_or_path):
        return None
    arch, found, blue_first = f"hf:{config.name_or_path}", None, None
    # The module needs nothing else from there, so that place may be gone.
    with suppress(PruneryError):
        found = _of_processor(normalisation, arch, config)
        blue_first = _of_processor(is_blue_first, arch, config)
    if blue_first:
        raise PruneryError(
            "This model's image processor puts blue first. Save both with save_pretrained and "
            "give that folder in place of the module: prunery then turns the colours round."
        )
    return found


def _module_config(model: nn.Module) -> Any:
    config = getattr(innermost(model), "config", None)
    return config if hasattr(config, "id2label") and hasattr(config, "name_or_path") else None


def _label_names(config: Any) -> tuple[str, ...]:
    # The library makes numbers of the keys in a file, but not of those given as a keyword.
    given = {str(number): name for number, name in config.id2label.items()}
    names = [str(given.get(str(n), f"LABEL_{n}")) for n in range(config.num_labels)]
    if all(name == f"LABEL_{n}" for n, name in enumerate(names)):
        return ()
    # ImageNet has two classes called crane.
    counts = Counter(names)
    return tuple(f"{name} ({n})" if counts[name] > 1 else name for n, name in enumerate(names))


def _of_processor(measure: Callable[[Any, int], T], arch: str, config: Any) -> T | None:
    """None if the model has no image processor."""
    with _library(arch) as (library, source):
        files = ("preprocessor_config.json", "processor_config.json")
        if config.model_type != "timm_wrapper" and not _has_any(library, source, files):
            return None
        processor = library.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        return measure(processor, getattr(config, "num_channels", 3))


def construct(arch: str, classes: int) -> nn.Module:
    """With new weights."""
    config = read_config(arch)
    config.num_labels = classes
    with _library(arch) as (library, _):
        model = library.AutoModelForImageClassification.from_config(
            config, dtype=torch.float32, **_OWN_CODE_ONLY
        )
    # CLIP's classifier only hands the keyword on, to the module that names it.
    for module in model.modules():
        if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
            module.register_forward_pre_hook(_at_any_size, with_kwargs=True)
            break
    if _of_processor(is_blue_first, arch, config):
        model.register_forward_pre_hook(_with_blue_first)
    return model


def published_state(arch: str) -> State:
    """Without what the library makes up, such as a classifier for a backbone."""
    config = read_config(arch)
    with _library(arch) as (library, source):
        model, report = library.AutoModelForImageClassification.from_pretrained(
            source, config=config, dtype=torch.float32, output_loading_info=True, **_OWN_CODE_ONLY
        )
    return {n: v for n, v in model.state_dict().items() if n not in report["missing_keys"]}


def with_library_keys(model: nn.Module, state: State, *, backbone: bool) -> State:
    """The library renames a file's keys as it loads them. Any other model's stay as they are.

    A `backbone` loses parts that the model has none of, such as a pooler or CLIP's text model.
    """
    config, own = _module_config(model), model.state_dict()
    if not (config and hasattr(model, "from_pretrained")) or state.keys() <= own.keys():
        return state
    with _quiet_library(type(model).__name__), torch.random.fork_rng(devices=[]):
        loaded, report = type(model).from_pretrained(  # type: ignore[attr-defined]
            None,
            config=copy.deepcopy(config),
            state_dict=dict(state),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    found = {n: v for n, v in loaded.state_dict().items() if n not in report["missing_keys"]}
    # Of what does not fit, the library gives only names and shapes, which is all an error needs.
    found |= {name: torch.zeros(shape) for name, shape, _ in report["mismatched_keys"]}
    kinds = {_kind(name, model.base_model_prefix) for name in own}
    spare = report["unexpected_keys"]
    spare = [n for n in spare if not backbone or _kind(n, model.base_model_prefix) in kinds]
    return found | dict.fromkeys(sorted(spare), torch.zeros(()))


def _kind(name: str, prefix: object) -> str:
    """The same for a key of every block, in a backbone's file and in a classifier's."""
    return re.sub(r"\d+", "", name.removeprefix(f"{prefix}."))


def name_classes(model: Any, classes: Sequence[str]) -> None:
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: number for number, name in enumerate(classes)}


def _at_any_size(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, {"interpolate_pos_encoding": True} | kwargs


def _with_blue_first(_: nn.Module, args: Any) -> Any:
    """Pictures given by keyword come from the library's processor, which has turned them."""
    return (args[0].flip(1), *args[1:]) if args else args


def _has_any(library: Any, source: str, files: Sequence[str]) -> bool:
    find = library.utils.cached_file
    return any(find(source, file, _raise_exceptions_for_missing_entries=False) for file in files)


@contextmanager
def _library(arch: str) -> Iterator[tuple[Any, str]]:
    """`transformers`, and what to ask it for."""
    name = arch.removeprefix("hf:")
    folder = user_path(name)
    if folder.exists() or Path(name).is_absolute() or name.startswith((".", "~")) or not name:
        if not (name and is_hugging_face(folder)):
            raise PruneryError(
                f"{arch} names no folder with a config.json. Give the one that save_pretrained "
                "wrote, or a name on the Hub such as hf:microsoft/resnet-50."
            )
        name = str(folder)
    with _quiet_library(
        arch, " Check the name, or give a whole local copy as hf:FOLDER."
    ) as library:
        yield library, name


@contextmanager
def _quiet_library(subject: str, advice: str = "") -> Iterator[Any]:
    """`transformers`, quiet and with its failures put plainly."""
    transformers = import_extra("transformers", subject)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield transformers
    except PruneryError:
        raise
    except Exception as error:  # The Hub, its HTTP client and the readers share no exception type.
        cause = " ".join(str(error).partition("\n")[0].split())[:300].rstrip(".")
        raise PruneryError(f"{subject} cannot be loaded: {cause}.{advice}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
