"""From the keys that a checkpoint has to those that the model wants."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from prunery.terminal import say
from prunery_runtime.errors import PruneryError, name_some

State = dict[str, Tensor]
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_INNER_WRAPPER = re.compile(r"(?<=\.)(module|_orig_mod)\.")
# What FLOP counters, weight averagers and side classifiers keep. None of it reaches the logits.
_UNUSED_KEY = re.compile(r"(^|\.)(total_ops$|total_params$|n_averaged$|aux(\d|logits)\.)", re.I)
_TRAINING_ONLY = re.compile(r"loss|criterion|optim|sched|scaler|metric|acc|epoch|step|rng", re.I)
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])|averaged", re.I)
_NUMBER = re.compile(r"\d+")
_MOST_RENAMINGS = 2


def matched_keys(state: State, wanted: State, origin: object, *, backbone: bool) -> State:
    """The checkpoint under the model's names, as far as that is beyond doubt."""
    if state.keys() == wanted.keys():
        return state
    state = {n: v for n, v in state.items() if n in wanted or not _UNUSED_KEY.search(n)}
    own = {_WRAPPER.sub("", name): name for name in wanted}
    # A wrapper around the whole is a prefix like any other, which tells the model from the rest.
    bare = {_INNER_WRAPPER.sub("", name): value for name, value in state.items()}
    if len(own) == len(wanted) and len(bare) == len(state):
        state = bare
    else:
        own = {name: name for name in wanted}
    shapes = {name: wanted[full] for name, full in own.items()}
    state = _one_model(_made_permanent(state, shapes), shapes, origin, backbone)
    return {own.get(name, name): value for name, value in _renamed(state, shapes, origin).items()}


def _made_permanent(state: State, wanted: State) -> State:
    """Work out the weights that torch's pruning, weight norm and spectral norm keep in parts."""
    state = dict(state)

    def take(stem: str, *parts: str) -> list[Tensor]:
        names = [stem + part for part in parts]
        kept_apart = any(f".{names[0]}".endswith(f".{name}") for name in wanted)
        found = not kept_apart and all(name in state for name in names)
        return [state.pop(name).float() for name in names] if found else []

    for name in list(state):
        if not (match := re.fullmatch(r"(.*)(_orig|_g|\.original0)", name)):
            continue
        stem = match[1]
        if parts := take(stem, "_orig", "_mask"):
            state[stem] = parts[0] * parts[1]
        elif parts := take(stem, "_orig", "_u", "_v"):
            state[stem] = parts[0] / (parts[1] @ parts[0].flatten(1) @ parts[2])
        elif parts := take(stem, "_g", "_v") or take(stem, ".original0", ".original1"):
            gain, direction = parts
            length = direction.square().sum_to_size(gain.shape).sqrt()
            state[stem.replace("parametrizations.", "")] = torch.div(gain * direction, length)
    return state


def _one_model(state: State, wanted: State, origin: object, backbone: bool) -> State:
    """Strip the prefix that a LightningModule or a trainer put before every key."""
    needed = [name for name in wanted if not name.endswith("num_batches_tracked")]
    prefixes = {
        name.removesuffix(end)
        for name in state
        for end in (needed[0], needed[-1])
        if f".{name}".endswith(f".{end}")
    }
    found = {prefix: sum(prefix + name in state for name in needed) for prefix in sorted(prefixes)}
    best = [prefix for prefix, count in found.items() if count == max(found.values())] or [""]
    plain = [prefix for prefix in best if not _AVERAGED.search(prefix)] or best
    if len(plain) > 1 and "" not in plain and found[plain[0]] == len(needed):
        raise PruneryError(f"The weights hold several models ({name_some(plain)}). Save one.")
    prefix = min(plain, key=len)
    twins = tuple(p for p in best if len(p) > len(prefix) and found[p] == len(needed))
    inside = {n: v for n, v in state.items() if n.startswith(prefix) and not n.startswith(twins)}
    left = [n for n in state if n not in inside and not _TRAINING_ONLY.search(n)]
    copies = tuple(p for p in best if p and p != prefix)
    others = [n for n in left if not (n.startswith(copies) or _AVERAGED.search(n))]
    if others and not backbone:
        raise PruneryError(
            f"Beside {prefix}*, {origin} holds {name_some(others)}, which the answers may depend "
            "on. Give the whole model as --arch package.module:factory, or save the state dict of "
            f"{prefix.rstrip('.')} alone and give any normalisation as --mean and --std."
        )
    if left:
        say(f"The model is loaded from {prefix}* in {origin}, and not from {name_some(left)}.")
    return {name.removeprefix(prefix): value for name, value in inside.items()}


def _renamed(state: State, wanted: State, origin: object) -> State:
    """Follow one layer's other name, or a word changed throughout, if the shapes leave no doubt."""
    missing, spare = _layers_not_in(wanted, state), _layers_not_in(state, wanted)
    pairs = {old: new for old in spare for new in missing if spare[old] == missing[new]}
    if not pairs or not len(set(pairs.values())) == len(missing) == len(spare):
        return state
    changes = {frozenset(old.split(".")) ^ frozenset(new.split(".")) for old, new in pairs.items()}
    # A layer under another number has another place, so the architectures differ.
    if any(_NUMBER.sub("", old) == _NUMBER.sub("", new) for old, new in pairs.items()):
        return state
    if len(changes) > _MOST_RENAMINGS or (len(pairs) > 1 and max(map(len, changes)) > 2):
        return state
    say(f"In {origin}, {name_some(f'{old} is taken for {new}' for old, new in pairs.items())}.")
    parts = ((*name.rpartition("."), value) for name, value in state.items())
    return {pairs.get(layer, layer) + dot + role: value for layer, dot, role, value in parts}


def _layers_not_in(state: State, other: State) -> dict[str, dict[str, torch.Size]]:
    known = {name.rpartition(".")[0] for name in other}
    layers: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    for name, value in state.items():
        layer, _, role = name.rpartition(".")
        if layer not in known and role != "num_batches_tracked":
            layers[layer][role] = value.shape
    return layers
