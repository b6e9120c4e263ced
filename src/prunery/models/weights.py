"""Reading, checking and writing state dicts."""

import hashlib
import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from prunery.atomic import write_atomically
from prunery.errors import PruneryError, name_some
from prunery.runs.folder import RunFolder

State = dict[str, Tensor]
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")


def read_state(path: str | Path) -> State:
    """A state dict from a run folder, safetensors, or torch.save. No pickled code runs."""
    path = Path(path).expanduser()
    if path.is_dir():
        RunFolder(path).read_result()
        path = RunFolder(path).weights
    if not path.is_file():
        raise PruneryError(f"There are no weights at {path}.")
    try:
        if path.suffix in (".safetensors", ".prunery"):
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise PruneryError(
            f"{path} is not a state dict of plain tensors, and prunery runs no pickled code. "
            "Save one with torch.save(model.state_dict(), FILE)."
        ) from None
    except Exception as error:  # Each way of being damaged has its own exception type.
        raise PruneryError(f"{path} cannot be read as weights: {error}") from None
    for key in _WRAPPER_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not any(isinstance(v, Tensor) for v in state.values()):
        raise PruneryError(f"{path} holds no state dict.")
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}


def load_state(model: nn.Module, state: State, origin: object, skip: tuple[str, ...] = ()) -> None:
    """Load every tensor but those in `skip`, or say exactly what does not match."""
    wanted = {name: value for name, value in model.state_dict().items() if name not in skip}
    state = {name: value for name, value in _unwrapped(state, wanted).items() if name not in skip}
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
    model.load_state_dict(state, strict=False)


def _unwrapped(state: State, wanted: State) -> State:
    """Strip the prefix that DDP, torch.compile or a LightningModule put before every key."""
    first = next(iter(wanted))
    prefixes = [name.removesuffix(first) for name in state if f".{name}".endswith(f".{first}")]
    whole = [p for p in prefixes if all(p + name in state for name in wanted)]
    if len(whole) > 1 and "" not in whole:
        raise PruneryError(f"The weights hold several models ({name_some(whole)}). Save one.")
    prefix = min(whole or prefixes, key=len, default="")
    return {name.removeprefix(prefix): v for name, v in state.items() if name.startswith(prefix)}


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
        digest.update(state[name].detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()
