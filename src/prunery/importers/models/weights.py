"""Reading and writing state dicts, and fitting them to a model."""

import hashlib
import math
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from prunery.importers.models.hugging_face import with_library_keys
from prunery.importers.models.key_names import State, matched_keys
from prunery.runs.folder import RunFolder
from prunery.terminal import say
from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some
from prunery_runtime.images.preprocess import Preprocess
from prunery_runtime.paths import is_hugging_face, user_path

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_DEEPEST = 4
_HOW_TO_SAVE = "torch.save(model.state_dict(), FILE)"
_POSITIONS = re.compile(r"pos_embed(ding|\d)?$")


class SavedWeights(NamedTuple):
    """`beside` has the entries that were saved around the state dict."""

    state: State
    beside: dict[object, object]


def read_state(path: str | Path) -> State:
    return read_weights(path).state


def read_weights(path: str | Path) -> SavedWeights:
    """From a run folder, safetensors, or torch.save. No pickled code runs."""
    path = user_path(path)
    if is_hugging_face(path) and not RunFolder(path).holds_run:
        raise PruneryError(f"{path} is a Hugging Face model. Give it as --arch, with no --weights.")
    if path.is_dir():
        RunFolder(path).read_result()
        path = RunFolder(path).weights
    if not path.is_file():
        raise PruneryError(f"There are no weights at {path}.")
    try:
        if path.suffix in (".safetensors", ".prunery"):
            return SavedWeights(safetensors.torch.load_file(path), {})
        saved = _unpickled(path)
    except Exception as error:  # Each way of being damaged has its own exception type.
        raise PruneryError(f"{path} cannot be read as weights: {error}") from None
    beside: dict[object, object] = {}
    for key in _WRAPPER_KEYS:
        if (
            isinstance(saved, Mapping)
            and isinstance(saved.get(key), Mapping)
            and _tensors(saved[key])
        ):
            _mention_the_rest(saved, key, path)
            beside |= saved
            saved = beside.pop(key)
    if not (state := _tensors(saved)):
        raise PruneryError(f"{path} holds no state dict. Save one with {_HOW_TO_SAVE}.")
    return SavedWeights(state, beside)


def _unpickled(path: Path) -> object:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ValueError(
                    "it is TorchScript, which holds code. If you trust it, save its weights with "
                    "torch.save(torch.jit.load(FILE).state_dict(), NEW_FILE)."
                )
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises turning the safe loader off.
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        held = named[1] if named else "its format, which is not what torch.save writes by default"
        raise ValueError(
            f"torch's safe loader refuses {held}, and prunery runs no pickled code. "
            f"Where you trust the file, load it and save the weights alone: {_HOW_TO_SAVE}."
        ) from None


def _tensors(saved: object, depth: int = _DEEPEST) -> State:
    """The tensors in nested mappings and lists, under dotted names."""
    is_optimiser = isinstance(saved, Mapping) and "param_groups" in saved
    if not depth or is_optimiser or not isinstance(saved, Mapping | list | tuple):
        return {}
    state = {}
    for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
        if isinstance(value, Tensor):
            state[str(key)] = value.detach().to_dense()
        else:
            state |= {f"{key}.{name}": each for name, each in _tensors(value, depth - 1).items()}
    return state


def _mention_the_rest(saved: Mapping, key: str, path: Path) -> None:
    size = max(each.numel() for each in _tensors(saved[key]).values())
    for name, value in saved.items():
        if name != key and any(each.numel() == size for each in _tensors(value).values()):
            advice = f"To use those weights and not {key!r}, save them in a file of their own."
            warnings.warn(
                f"{path} also holds {name!r}, which is not read. {advice}", PruneryWarning, 3
            )


def saved_normalisation(beside: Mapping[object, object], origin: object) -> Preprocess | None:
    """The `mean` and `std` that were saved beside the weights."""
    if not beside.keys() & {"mean", "std"}:
        return None
    with suppress(KeyError, TypeError, ValueError, RuntimeError):
        both = [torch.as_tensor(beside[key], dtype=torch.float64) for key in ("mean", "std")]
        # A bare number may as well be the mean of some score.
        if all(x.ndim and x.numel() in (1, 3) and 0 <= x.min() <= x.max() <= 1 for x in both):
            mean, std = (tuple(each.flatten().tolist()) for each in both)
            found = Preprocess(mean, std)
            say(f"The pixels are normalised by the mean and std that {origin} records.")
            return found
    raise PruneryError(
        f"{origin} records a mean or std, but not both for each channel on a scale of 0 to 1. Give "
        "the --mean and --std that the model was trained with."
    )


def load_state(model: nn.Module, state: State, origin: object) -> None:
    load_exactly(model, with_model_keys(model, state, origin), origin)


def with_model_keys(
    model: nn.Module, state: State, origin: object, *, backbone: bool = False
) -> State:
    """A `backbone` may have been saved among other layers, which are passed over."""
    state = matched_keys(state, model.state_dict(), origin, backbone=backbone)
    return with_library_keys(model, state, backbone=backbone)


def load_exactly(model: nn.Module, state: State, origin: object) -> None:
    """Load every tensor, or say exactly what does not match."""
    wanted = model.state_dict()
    faults = {
        "missing": [n for n in wanted if n not in state and not n.endswith("num_batches_tracked")],
        "unexpected": [name for name in state if name not in wanted],
        "of another shape": [
            f"{name} ({list(state[name].shape)} for {list(value.shape)})"
            for name, value in wanted.items()
            if name in state and state[name].shape != value.shape
        ],
        "not finite": [name for name, value in state.items() if not value.isfinite().all()],
    }
    if any(faults.values()):
        listed = "; ".join(f"{kind}: {name_some(keys)}" for kind, keys in faults.items() if keys)
        raise PruneryError(f"The weights in {origin} do not fit the model. Keys {listed}.")
    restore_state(model, wanted | state)


def restore_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, with the layers' version numbers, which files lose and MNASNet demands."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    model.load_state_dict(versioned)


def state_copy(model: nn.Module) -> State:
    return {
        name: value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in model.state_dict().items()
    }


def write_state(model: nn.Module, path: Path) -> None:
    write_atomically(path, safetensors.torch.save(state_copy(model)))


def state_digest(state: State) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode())
        if not nn.parameter.is_lazy(state[name]):
            digest.update(state[name].detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()


def with_fitted_positions(state: State, model: nn.Module, size: tuple[int, ...]) -> State:
    """Positions learnt on a square of patches are interpolated; class tokens keep their own."""
    state = dict(state)
    for name, own in model.named_parameters():
        if _POSITIONS.search(name) and name in state and state[name].ndim == own.ndim:
            if own.ndim == 3 and state[name].shape[::2] == own.shape[::2]:
                state[name] = _as_tokens(state[name], own.shape[1], size, name)
            elif own.ndim == 4 and state[name].shape[:2] == own.shape[:2]:
                state[name] = _as_map(state[name], own.shape[2], own.shape[3], name)
    return state


def _as_tokens(old: Tensor, tokens: int, size: tuple[int, ...], name: str) -> Tensor:
    side = math.isqrt(old.shape[1])
    others = old.shape[1] - side * side
    patches = tokens - others
    grids = [(rows, patches // rows) for rows in range(1, patches + 1) if patches % rows == 0]
    if not grids:
        return old
    grid = min(grids, key=lambda grid: abs(math.log(grid[0] * size[1] / (grid[1] * size[0]))))
    square = old[:, others:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return torch.cat([old[:, :others], _as_map(square, *grid, name).flatten(2).mT], 1)


def _as_map(old: Tensor, rows: int, columns: int, name: str) -> Tensor:
    """As timm does it."""
    if old.shape[2:] == (rows, columns):
        return old
    say(f"Interpolating {name} from {old.shape[2]}x{old.shape[3]} patches to {rows}x{columns}.")
    return nn.functional.interpolate(old.float(), (rows, columns), mode="bicubic", antialias=True)
