"""A float32 model's tensors: each is one array of the file, or two if it is sparse."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from prunery.graph.tensors import SparseTensor

# What a second tensor and a shape add to the header.
_SPARSE_OVERHEAD = 100


class PlainWriter:
    def __init__(self, version: int) -> None:
        self.version = version
        self.arrays: dict[str, np.ndarray] = {}

    def put(self, name: str, tensor: Any) -> list[int] | None:
        """What the header must say for `get` to find the tensor."""
        tensor = np.asarray(tensor)
        if tensor.dtype == np.float32 and np.count_nonzero(tensor) < 0.8 * tensor.size:
            sparse = SparseTensor.of(tensor)
            gaps = min(sparse.gaps(np.uint8), sparse.gaps(np.uint16), key=lambda each: each.nbytes)
            if gaps.nbytes + sparse.values.nbytes + _SPARSE_OVERHEAD < tensor.nbytes:
                self.arrays |= {f"{name}.gaps": gaps, f"{name}.values": sparse.values}
                return list(tensor.shape)
        self.arrays[name] = np.ascontiguousarray(tensor)
        return None

    def finish(self, header: dict[str, Any]) -> bytes:
        text = json.dumps({"format_version": self.version} | header, separators=(",", ":"))
        return safetensors.numpy.save(self.arrays, {"prunery": text})


class PlainReader:
    def __init__(self, file: Any, metadata: dict[str, Any]) -> None:
        self.file, self.header = file, metadata

    def declared_shape(self, entry: Any) -> Any:
        """The shape of a tensor that takes more memory than it does room in the file."""
        return entry

    def get(self, name: str, entry: Any) -> np.ndarray | SparseTensor:
        if entry is None:
            return self.file.get_tensor(name)
        gaps, values = (self.file.get_tensor(f"{name}.{part}") for part in ("gaps", "values"))
        return SparseTensor.from_gaps(tuple(entry), gaps, values)
