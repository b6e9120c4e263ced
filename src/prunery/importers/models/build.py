"""From an `--arch` to a module."""

import importlib
import inspect
import os
import sys
from typing import Any

from torch import nn

from prunery.importers.models import hugging_face, inception, resnet
from prunery.importers.models.surgery import shrink_stem, weighted_layers
from prunery.importers.models.weights import (
    State,
    load_exactly,
    read_state,
    with_fitted_positions,
    with_model_keys,
)
from prunery.importers.models.working_copy import innermost, working_copy
from prunery.runs.folder import RunFolder
from prunery_runtime.errors import PruneryError, suggestion
from prunery_runtime.images.preprocess import PIXELS, ImageShape, Preprocess
from prunery_runtime.paths import is_onnx, user_path

_FORMS = (
    " Others are named FILE.onnx, hf:NAME, timm:NAME, torchvision:NAME or package.module:factory."
)
# `headless:` names one of timm's MobileNets, without the hidden layer before its classifier.
_TIMM = ("timm", "headless")
_IMAGENET = PIXELS["imagenet"]
# torchvision's efficientnet_v2_l alone takes these. Its depth tells it from its siblings.
_HALVES, _EFFICIENTNET_V2_L_BLOCKS = Preprocess((0.5,) * 3, (0.5,) * 3), 79


def check_arch(arch: str) -> None:
    """Refuse an unknown name, before any data is read."""
    if is_onnx(arch):
        if not user_path(arch).is_file():
            raise PruneryError(f"There is no ONNX file at {arch}.")
        return
    library, colon, name = arch.partition(":")
    if hugging_face.is_arch(arch):
        hugging_face.read_config(arch)
        return
    if not colon:
        known: list[str] = list(resnet.NAMES)
    elif library == "torchvision":
        import torchvision

        known = [f"torchvision:{n}" for n in torchvision.models.list_models(torchvision.models)]
    elif library in _TIMM:
        import timm

        pattern = "mobilenetv[34]*" if library == "headless" else ""
        names = timm.list_pretrained(pattern) if "." in name else timm.list_models(pattern)
        known = [f"{library}:{each}" for each in names]
    else:
        _factory(library, name)
        return
    if arch not in known:
        advice = _how_to_give(arch) or suggestion(arch, known) or _FORMS
        raise PruneryError(f"There is no model {arch!r}.{advice}")


def _how_to_give(arch: str) -> str:
    """For a model in a form that `--arch` does not take."""
    path = user_path(arch)
    if path.suffix in (".keras", ".h5", ".pb", ".tflite") or (path / "saved_model.pb").is_file():
        return " Convert TensorFlow's float model to ONNX with tf2onnx, and give that file."
    if path.is_file() or RunFolder(path).holds_run:
        return (
            " --arch takes a file only if it is ONNX. Give weights or a run as --weights, with "
            "their architecture as --arch; for Hugging Face, give the whole folder."
        )
    if path.is_dir():
        return " A Hugging Face folder must hold the config.json that save_pretrained wrote."
    if arch.count("/") == 1 and ":" not in arch:
        return f" For a model on the Hugging Face Hub, give hf:{arch}."
    return ""


def is_from_library(arch: str) -> bool:
    return arch.partition(":")[0] in ("torchvision", *_TIMM)


def library_normalisation(arch: str, trained: bool = True) -> Preprocess:
    """What the library's ImageNet weights expect, and so all that was `trained` from them."""
    library, _, name = arch.partition(":")
    if library == "torchvision" and trained:
        published = _torchvision_weights(name).transforms()
        return Preprocess(published.mean, published.std)
    if library not in _TIMM:
        return _IMAGENET
    import timm

    config = timm.get_pretrained_cfg(name)
    return Preprocess(config.mean, config.std) if config else _IMAGENET


def _torchvision_weights(name: str) -> Any:
    """The first recipe's, which the papers used. The largest nets have only later ones."""
    import torchvision

    published = torchvision.models.get_model_weights(name)
    return published.__members__.get("IMAGENET1K_V1", published["DEFAULT"])


def module_normalisation(model: nn.Module) -> Preprocess | None:
    """What a torchvision, timm or Hugging Face module expects; None for any other."""
    model = innermost(model)
    config = getattr(model, "pretrained_cfg", {})
    if "mean" in config:
        return Preprocess(config["mean"], config["std"])
    if not type(model).__module__.startswith("torchvision."):
        return hugging_face.module_preprocess(model)
    blocks = sum(type(each).__name__.endswith("MBConv") for each in model.modules())
    return _HALVES if blocks == _EFFICIENTNET_V2_L_BLOCKS else _IMAGENET


def build_model(
    arch: str,
    classes: int,
    shape: ImageShape,
    *,
    pretrained: State | None = None,
    imagenet_stem: bool = False,
    small_stem: bool = False,
) -> nn.Module:
    """A model with a new classifier, and otherwise the `pretrained` weights if they are given."""
    check_arch(arch)
    large_images = (
        imagenet_stem or pretrained is not None or min(shape[1:]) > resnet.LARGEST_SMALL_IMAGE
    )
    model = _construct(arch, classes, shape, large_images)
    if pretrained is not None:
        load_backbone(model, pretrained, shape)
        if arch in inception.ARCHS:
            vars(model).update(transform_input=True)
    if small_stem:
        shrink_stem(model)
    return model


def load_backbone(model: nn.Module, pretrained: State, shape: ImageShape | None = None) -> None:
    """All but the classifiers. With the images' `shape`, learnt positions are fitted to it."""
    origin = "the pretrained checkpoint"
    state = with_model_keys(model, pretrained, origin, backbone=True)
    state = with_fitted_positions(state, model, shape[1:]) if shape else state
    new = _classifiers(model, state)
    own = {n: v for n, v in model.state_dict().items() if n.rpartition(".")[0] in new}
    load_exactly(
        model, {n: v for n, v in state.items() if n.rpartition(".")[0] not in new} | own, origin
    )


def _classifiers(model: nn.Module, pretrained: State) -> set[str]:
    """The last layer, and any twin: a distilled net's other layer with a row for each class."""
    own = model.state_dict()
    *others, last = weighted_layers(model)

    def rows(layer: str) -> list[int | None]:
        weights = (state.get(f"{layer}.weight") for state in (own, pretrained))
        return [None if weight is None else len(weight) for weight in weights]

    now, before = rows(last)
    return {last, *(name for name in others if now != before and rows(name) == [now, before])}


def pretrained_state(arch: str, local_copy: str | None) -> State:
    if local_copy:
        return read_state(local_copy)
    if hugging_face.is_arch(arch):
        return hugging_face.published_state(arch)
    library, _, name = arch.partition(":")
    if arch in (f"resnet{depth}" for depth in resnet.FOUR_STAGE_BLOCKS):
        library, name = "torchvision", arch
    try:
        if library in _TIMM:
            return _from_timm(arch, pretrained=True).state_dict()
        if library == "torchvision":
            import torchvision

            weights = _torchvision_weights(name)
            return torchvision.models.get_model(name, weights=weights).state_dict()
        cause = "none are published"
    except Exception as error:  # Hubs and their HTTP clients share no exception type.
        cause = " ".join(str(error).split())[:200]
    raise PruneryError(
        f"The ImageNet weights of {arch} cannot be had ({cause}). "
        "Give a local copy with --pretrained-weights FILE, or leave --pretrained out."
    )


def _construct(arch: str, classes: int, shape: ImageShape, large_images: bool) -> nn.Module:
    library, colon, name = arch.partition(":")
    if hugging_face.is_arch(arch):
        return hugging_face.construct(arch, classes)
    if not colon:
        preact, depth = arch.startswith("pre"), int(arch.rpartition("resnet")[2])
        return resnet.ResNet(depth, classes, shape[0], preact=preact, large_images=large_images)
    if library in _TIMM:
        import timm

        fixed = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        return _from_timm(arch, num_classes=classes, img_size=shape[1:] if fixed else None)
    if library == "torchvision":
        import torchvision

        # The Inception family's side classifiers would make the model return a tuple.
        plain = {"aux_logits": False, "init_weights": True}
        options: dict[str, Any] = plain if arch in inception.ARCHS else {}
        if name.startswith("vit_"):
            patch = int(name.rpartition("_")[2])
            if shape[1] != shape[2] or shape[1] % patch:
                raise PruneryError(
                    f"{arch} takes square images whose side is a multiple of {patch}, and these "
                    f"are {shape[1]}x{shape[2]}. Give such an --image-size."
                )
            options = {"image_size": shape[1]}
        return torchvision.models.get_model(name, num_classes=classes, **options)
    factory = _factory(library, name)
    takes_classes = "num_classes" in inspect.signature(factory).parameters
    try:
        model = factory(num_classes=classes) if takes_classes else factory()
    except Exception as error:  # The user's own code may raise anything.
        raise PruneryError(f"Calling {arch} failed: {error!r}.") from error
    if not isinstance(model, nn.Module):
        raise PruneryError(f"{arch} returned a {type(model).__name__}, not a torch.nn.Module.")
    return working_copy(model)


def _from_timm(arch: str, **options: Any) -> nn.Module:
    import timm

    library, _, name = arch.partition(":")
    model: Any = timm.create_model(name, **options)
    if library == "headless":
        model.conv_head, model.norm_head, model.act2 = nn.Identity(), nn.Identity(), nn.Identity()
        model.classifier = nn.Linear(model.num_features, model.num_classes)
    return model


def _factory(module_name: str, name: str) -> Any:
    # A console script, unlike `python -m`, does not look in the working folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # The user's own code may raise anything.
        hint = suggestion(module_name, ("torchvision", "timm", "hf"))
        raise PruneryError(f"{module_name} cannot be imported: {error}.{hint}") from error
    if not callable(getattr(module, name, None)):
        raise PruneryError(
            f"{module_name} has no function {name!r}.{suggestion(name, dir(module))}"
        )
    return getattr(module, name)
