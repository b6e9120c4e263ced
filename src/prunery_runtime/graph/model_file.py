"""The model file: safetensors, plain for a float32 model and packed for an int16 one."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import ModelFileError, PruneryError
from prunery_runtime.graph.checks import MAX_CHANNELS, GraphError, require, whole_numbers
from prunery_runtime.graph.confidence import UNCALIBRATED, Confidence
from prunery_runtime.graph.graph import Graph, Node
from prunery_runtime.graph.packed_store import MAX_HEADER_BYTES, PackedReader, PackedWriter
from prunery_runtime.graph.plain_store import PlainReader, PlainWriter
from prunery_runtime.graph.ranges import Ranges
from prunery_runtime.images.preprocess import Preprocess
from prunery_runtime.paths import is_onnx, user_path

MAX_NODES = 20_000
MAX_WEIGHTS = 1 << 29
# Only convolutions can stay sparse in memory.
MAX_OTHER_VALUES = 1 << 26
MAX_TOTAL_CHANNELS = 1 << 23
MAX_TOTAL_VALUES = 1 << 31
MAX_MACS = 1 << 40
FORMAT_VERSION = 3


@dataclass(frozen=True)
class ModelFile:
    """With `ranges`, the engine runs it in int16."""

    graph: Graph
    classes: tuple[str, ...] | None = None
    preprocess: Preprocess | None = None
    ranges: Ranges | None = None
    confidence: Confidence | None = None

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
    def confidence_or_default(self) -> Confidence:
        """What the engine and every export go by."""
        return self.confidence or UNCALIBRATED

    @property
    def ending(self) -> str:
        """What the outputs are: `probabilities` after a softmax or a sigmoid, else `logits`."""
        node = self.graph.nodes[-1]
        while node.op in ("flatten", "gather", "resize"):
            node = self.graph.nodes[node.inputs[0]]
        return "probabilities" if node.attrs.get("kind") in ("plain", "sigmoid") else "logits"


def encode_model(model: ModelFile) -> bytes:
    graph, ranges = model.graph, model.ranges
    store = PlainWriter() if ranges is None else PackedWriter()
    nodes = []
    for number, node in enumerate(graph.nodes[1:], 1):
        tensors = {role: store.put(f"{number}.{role}", t) for role, t in node.tensors.items()}
        entry = {"name": node.name, "inputs": node.inputs, "attrs": node.attrs, "tensors": tensors}
        nodes.append({"op": node.op} | {key: value for key, value in entry.items() if value})
    header: dict[str, Any] = {
        "input_shape": graph.input_shape,
        "flat_output": graph.flat_output,
        "classes": model.classes,
        "preprocess": model.preprocess and model.preprocess.as_dict(),
        **({"confidence": asdict(model.confidence)} if model.confidence else {}),
        "nodes": nodes,
    }
    if ranges is not None and isinstance(store, PackedWriter):
        header |= {"wide": sorted(ranges.in_float32), "byte_inputs": sorted(ranges.byte_inputs)}
        for number in sorted(ranges.exponents):
            store.write("exponents", ranges.exponents[number].astype(np.int8))
    try:
        _check_totals(graph)
        return store.finish(header, FORMAT_VERSION)
    except GraphError as error:
        raise PruneryError(f"The model is past a limit of the model file: {error}.") from None


def write_model(model: ModelFile, path: str | Path) -> None:
    write_atomically(user_path(path), encode_model(model))


def read_model(path: str | Path, *, keep_sparse: bool = False) -> ModelFile:
    """Read and validate. With `keep_sparse`, convolutions' weights may be SparseTensors.

    An int16 model needs that to be run or written again, since only they hold its 8-bit codes.
    """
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
            facts = json.loads(metadata["prunery"])
            version = facts["format_version"]
            require(version in range(1, FORMAT_VERSION + 1), "a newer prunery wrote it; upgrade")
            packed = version > 1 and "nodes" not in facts
            return _decode((PackedReader if packed else PlainReader)(file, facts), keep_sparse)
    except (ValueError, safetensors.SafetensorError) as error:
        cause = str(error).rstrip(".")
    except MemoryError:
        cause = "it needs more memory than this process can have"
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"its header is malformed ({type(error).__name__}: {error})"
    if is_onnx(path):
        cause = "it is ONNX, which prunery.load reads and prunery.save then writes as a model file"
    raise ModelFileError(f"{path} is not a usable prunery model: {cause}.")


def _decode(store: PlainReader | PackedReader, keep_sparse: bool) -> ModelFile:
    header = store.header
    require(len(header["nodes"]) < MAX_NODES, f"it has over {MAX_NODES:,} nodes")
    graph = Graph(header["input_shape"], bool(header["flat_output"]))
    weights = others = 0
    for number, entry in enumerate(header["nodes"], 1):
        tensors: dict[str, Any] = {}
        for role, stored in entry.get("tensors", {}).items():
            is_weight = (entry["op"], role) == ("conv", "weight")
            if (shape := store.declared_shape(stored)) is not None:
                rank = min(max(len(shape), 1), 4)
                size = math.prod(whole_numbers(shape, rank, 1, MAX_CHANNELS, "a tensor's shape"))
                weights, others = (
                    (weights + size, others) if is_weight else (weights, others + size)
                )
                require(weights <= MAX_WEIGHTS, f"it has over {MAX_WEIGHTS:,} weights")
                require(others <= MAX_OTHER_VALUES, f"it has over {MAX_OTHER_VALUES:,} constants")
            tensor = store.get(f"{number}.{role}", stored)
            tensors[role] = tensor if keep_sparse and is_weight else np.asarray(tensor)
        inputs, attrs = tuple(entry.get("inputs", ())), dict(entry.get("attrs", {}))
        graph.add(Node(str(entry["op"]), inputs, attrs, tensors, str(entry.get("name", ""))))
    _check_totals(graph)
    ranges = None
    if isinstance(store, PlainReader):
        store.check_crc()
    else:
        exponents = {
            number: store.read("exponents", node.shape[0], np.int8)
            for number, node in enumerate(graph.nodes)
            if node.operation.has_own_range()
        }
        # Format 2 had no 8-bit inputs.
        byte_inputs = frozenset(header.get("byte_inputs", ()))
        ranges = Ranges(exponents, frozenset(header["wide"]), byte_inputs)
        ranges.check(graph)
    classes, preprocess = header["classes"], header["preprocess"]
    require(classes is None or isinstance(classes, list), "its classes are not a list")
    return ModelFile(
        graph,
        None if classes is None else tuple(map(str, classes)),
        None if preprocess is None else Preprocess(**preprocess),
        ranges,
        Confidence(**header["confidence"]) if "confidence" in header else None,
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
