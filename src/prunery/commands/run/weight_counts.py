"""How many weights a run removed, and what it started from."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo
from torch import Tensor, nn

from prunery.pruning.scope import count_weights, prunable_weights
from prunery.runs.folder import RunFolder
from prunery.runs.result import Layer
from prunery.runs.settings.run import RunSettings
from prunery_runtime.graph.graph import Graph
from prunery_runtime.paths import is_onnx, user_path


def weight_counts(
    weights: dict[str, Tensor], by_filter: bool, whole: Graph, delivered: Graph
) -> list[Layer]:
    kept = {name: int(weight.count_nonzero()) for name, weight in weights.items()}
    if by_filter:
        # A removed filter takes along the next layer's weights that read it.
        left = _nonzero(delivered)
        kept |= {name: min(kept[name], left[name]) for name in kept.keys() & _nonzero(whole)}
    return [Layer(name=name, weights=w.numel(), nonzero=kept[name]) for name, w in weights.items()]


def given_nonzero(start: nn.Module, exclude: Sequence[str]) -> int:
    return count_weights(prunable_weights(start, exclude).values())[1]


def given_bytes(settings: RunSettings, dense_bytes: int) -> int | None:
    """The size of the model that the run was given as a file or a run folder, if it still is."""
    with suppress(OSError):
        if settings.weights:
            run = RunFolder(settings.weights)
            # A checkpoint may also hold an optimiser, which is no part of the model.
            return min(dense_bytes, (run.model if run.path.is_dir() else run.path).stat().st_size)
        if is_onnx(settings.arch):
            path = user_path(settings.arch)
            tensors = onnx.load(path, "protobuf", load_external_data=False).graph.initializer
            beside = {ExternalDataInfo(each).location for each in tensors if each.external_data}
            return sum((path.parent / name).stat().st_size for name in {path.name, *beside})
    return None


def _nonzero(graph: Graph) -> Counter[str]:
    """By layer. One that runs twice has two nodes, and one set of weights."""
    counts: Counter[str] = Counter()
    for node in graph.nodes:
        if node.op == "conv":
            counts[node.name] = max(
                counts[node.name], int(np.count_nonzero(node.tensors["weight"]))
            )
    return counts
