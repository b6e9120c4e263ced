"""Which weights are prunable."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from prunery.importers.models.surgery import weight_name, weighted_layers
from prunery_runtime.errors import PruneryError, name_some, suggestion

# Set on a layer that the scores do not depend on, such as a side classifier, which no file holds.
IDLE = "_prunery_idle"


def excluded_layers(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    """A pattern matches a layer's name, its weight's name, or the name of a module around it."""
    names = weighted_layers(model)
    excluded: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = {
            name
            for name, layer in names.items()
            if fnmatchcase(name, pattern)
            or fnmatchcase(f"{name}.{weight_name(layer)}", pattern)
            or fnmatchcase(name, f"{pattern}.*")
        }
        if not matched:
            raise PruneryError(
                f"The pattern {pattern!r} matches no convolution or linear layer. "
                f"The layers are {name_some(names)}.{suggestion(pattern, names)}"
            )
        excluded |= matched
    return excluded


def prunable_weights(model: nn.Module, exclude: Sequence[str] = ()) -> dict[str, Tensor]:
    """Convolution and linear weights by layer name. A tied weight appears once."""
    layers = weighted_layers(model)
    excluded = excluded_layers(model, exclude)
    seen = {id(_stored_weight(layers[name])) for name in excluded}
    weights: dict[str, Tensor] = {}
    for name, layer in layers.items():
        if name in excluded or getattr(layer, IDLE, False):
            continue
        if (weight := _stored_weight(layer)) is None:
            raise PruneryError(
                f"The weight of {name} is computed by a parametrisation or another pruning tool. "
                "Make it permanent first, with torch's remove_parametrizations, remove_weight_norm "
                f"or prune.remove, or exclude {name!r}."
            )
        if id(weight) not in seen:
            seen.add(id(weight))
            weights[name] = weight
    if not weights:
        raise PruneryError("There is no convolution or linear layer left to prune.")
    return weights


def _stored_weight(layer: nn.Module) -> Tensor | None:
    """The parameter whose zeros are the weight's: under spectral norm, the one that it divides."""
    if parametrize.is_parametrized(layer, "weight"):
        steps = layer.get_submodule("parametrizations.weight")
        spectral = [*map(type, steps.children())] == [parametrizations._SpectralNorm]
        return steps.get_parameter("original") if spectral else None
    masks = hasattr(layer, "weight_mask") and not layer.get_buffer("weight_mask").all()
    weight = getattr(layer, "weight_orig", getattr(layer, weight_name(layer)))
    return weight if isinstance(weight, nn.Parameter) and not masks else None


def count_weights(weights: Iterable[Tensor]) -> tuple[int, int]:
    """How many weights there are, and how many of them are not zero."""
    counts = [(weight.numel(), int(weight.count_nonzero())) for weight in weights]
    return sum(total for total, _ in counts), sum(nonzero for _, nonzero in counts)


def sparsity_of(weights: Iterable[Tensor]) -> float:
    total, nonzero = count_weights(weights)
    return 1 - nonzero / total
