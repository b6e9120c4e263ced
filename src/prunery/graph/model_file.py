"""The model file: safetensors, with the graph as JSON in its metadata."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from prunery.atomic import write_atomically
from prunery.errors import ModelFileError, PruneryError
from prunery.graph.graph import Graph, Node
from prunery.graph.operations import MAX_CHANNELS, GraphError, require, whole_numbers
from prunery.graph.tensors import SparseTensor
from prunery.images.preprocess import Preprocess
from prunery.paths import user_path

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 16 << 20
MAX_NODES = 20_000
MAX_WEIGHTS = 1 << 29
# Only convolutions can stay sparse in memory.
MAX_OTHER_VALUES = 1 << 26
MAX_TOTAL_CHANNELS = 1 << 23
MAX_TOTAL_VALUES = 1 << 31
MAX_MACS = 1 << 40
# What a second tensor and a shape add to the header.
_SPARSE_OVERHEAD = 100


@dataclass(frozen=True)
class ModelFile:
    graph: Graph
    classes: tuple[str, ...] | None = None
    preprocess: Preprocess | None = None

    def __post_init__(self) -> None:
        outputs = self.graph.output_shape[0]
        if self.classes is not None and len(self.classes) not in (outputs, max(outputs, 2)):
            raise PruneryError(f"{len(self.classes)} classes are named for {outputs} outputs.")
        if self.preprocess is not None:
            self.preprocess.check_channels(self.graph.input_shape[0])

    @property
    def class_names(self) -> tuple[str, ...]:
        """A single output chooses between two classes, of which the file may name the second."""
        names = self.classes or tuple(map(str, range(max(2, self.graph.output_shape[0]))))
        return names if len(names) > 1 else (f"not {names[0]}", names[0])

    @property
    def ending(self) -> str:
        """What the outputs are: `probabilities` after a softmax or a sigmoid, else `logits`."""
        node = self.graph.nodes[-1]
        while node.op in ("flatten", "gather", "resize"):
            node = self.graph.nodes[node.inputs[0]]
        return "probabilities" if node.attrs.get("kind") in ("plain", "sigmoid") else "logits"


def encode_model(model: ModelFile) -> bytes:
    try:
        _check_totals(model.graph)
    except GraphError as error:
        raise PruneryError(f"The model is past a limit of the model file: {error}.") from None
    arrays: dict[str, np.ndarray] = {}
    nodes = []
    for number, node in enumerate(model.graph.nodes[1:], 1):
        tensors: dict[str, list[int] | None] = {}
        for role, tensor in node.tensors.items():
            parts = _smaller_encoding(np.asarray(tensor))
            arrays |= {f"{number}.{role}{suffix}": part for suffix, part in parts.items()}
            tensors[role] = None if "" in parts else list(tensor.shape)
        entry = {"name": node.name, "inputs": node.inputs, "attrs": node.attrs, "tensors": tensors}
        nodes.append({"op": node.op} | {key: value for key, value in entry.items() if value})
    header = {
        "format_version": FORMAT_VERSION,
        "input_shape": model.graph.input_shape,
        "flat_output": model.graph.flat_output,
        "classes": model.classes,
        "preprocess": model.preprocess and model.preprocess.as_dict(),
        "nodes": nodes,
    }
    return safetensors.numpy.save(arrays, {"prunery": json.dumps(header, separators=(",", ":"))})


def write_model(model: ModelFile, path: str | Path) -> None:
    write_atomically(user_path(path), encode_model(model))


def read_model(path: str | Path, *, keep_sparse: bool = False) -> ModelFile:
    """Read and validate. With `keep_sparse`, convolutions' weights may be SparseTensors."""
    path = user_path(path)
    if not path.is_file():
        raise ModelFileError(f"There is no model file at {path}.")
    try:
        with path.open("rb") as raw:
            header_bytes = int.from_bytes(raw.read(8), "little")
        require(header_bytes <= MAX_HEADER_BYTES, "it has no safetensors header of up to 16 MiB")
        # A mapped file would be resident beside the copies of its tensors.
        with safetensors.safe_open(path, "np", backend="pread") as file:
            metadata = file.metadata() or {}
            require("prunery" in metadata, "it has no graph; is it a state dict?")
            return _decode(json.loads(metadata["prunery"]), file, keep_sparse)
    except (ValueError, safetensors.SafetensorError) as error:
        cause = str(error).rstrip(".")
    except MemoryError:
        cause = "it needs more memory than this process can have"
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"its header is malformed ({type(error).__name__}: {error})"
    raise ModelFileError(f"{path} is not a usable prunery model: {cause}.")


def _smaller_encoding(tensor: np.ndarray) -> dict[str, np.ndarray]:
    if tensor.dtype == np.float32 and np.count_nonzero(tensor) < 0.8 * tensor.size:
        sparse = SparseTensor.of(tensor)
        gaps = sparse.gaps()
        if gaps.nbytes + sparse.values.nbytes + _SPARSE_OVERHEAD < tensor.nbytes:
            return {".gaps": gaps, ".values": sparse.values}
    return {"": np.ascontiguousarray(tensor)}


def _decode(header: dict[str, Any], file: Any, keep_sparse: bool) -> ModelFile:
    require(header["format_version"] == FORMAT_VERSION, "a newer prunery wrote it; upgrade")
    require(len(header["nodes"]) < MAX_NODES, f"it has over {MAX_NODES:,} nodes")
    graph = Graph(header["input_shape"], bool(header["flat_output"]))
    declared = {True: 0, False: 0}
    for number, entry in enumerate(header["nodes"], 1):
        tensors: dict[str, Any] = {}
        for role, shape in entry.get("tensors", {}).items():
            if shape is None:
                tensors[role] = file.get_tensor(f"{number}.{role}")
                continue
            shape = whole_numbers(shape, min(len(shape), 4), 1, MAX_CHANNELS, "a tensor's shape")
            is_weight = (entry["op"], role) == ("conv", "weight")
            declared[is_weight] += math.prod(shape)
            require(declared[True] <= MAX_WEIGHTS, f"it has over {MAX_WEIGHTS:,} weights")
            require(
                declared[False] <= MAX_OTHER_VALUES, f"it has over {MAX_OTHER_VALUES:,} constants"
            )
            parts = (file.get_tensor(f"{number}.{role}.{part}") for part in ("gaps", "values"))
            sparse = SparseTensor.from_gaps(shape, *parts)
            tensors[role] = sparse if keep_sparse and is_weight else np.asarray(sparse)
        inputs, attrs = tuple(entry.get("inputs", ())), dict(entry.get("attrs", {}))
        graph.add(Node(str(entry["op"]), inputs, attrs, tensors, str(entry.get("name", ""))))
    _check_totals(graph)
    classes, preprocess = header["classes"], header["preprocess"]
    require(classes is None or isinstance(classes, list), "its classes are not a list")
    return ModelFile(
        graph,
        None if classes is None else tuple(map(str, classes)),
        None if preprocess is None else Preprocess(**preprocess),
    )


def _check_totals(graph: Graph) -> None:
    nodes = graph.nodes
    weights = sum(math.prod(t.shape) for node in nodes for t in node.tensors.values())
    for what, total, limit in (
        ("nodes", len(nodes), MAX_NODES),
        ("weights", weights, MAX_WEIGHTS),
        ("channels", sum(node.shape[0] for node in nodes), MAX_TOTAL_CHANNELS),
        ("values", sum(math.prod(node.shape) for node in nodes), MAX_TOTAL_VALUES),
        ("multiply-accumulates", graph.macs(), MAX_MACS),
    ):
        require(total <= limit, f"it has over {limit:,} {what}")
    require(graph.follows_input()[-1], "its output is not joined to its input")
    require(not graph.flat_output or graph.output_shape[1:] == (1, 1), "its output is not flat")
