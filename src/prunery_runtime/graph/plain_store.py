"""A float32 model's tensors: each is one array of the file, or two if it is sparse."""

import json
import zlib
from typing import Any

import numpy as np
import safetensors.numpy

from prunery_runtime.graph.checks import require
from prunery_runtime.graph.tensors import SparseTensor

# What a second tensor and a shape add to the header.
_SPARSE_OVERHEAD = 100


def _text(header: dict[str, Any]) -> str:
    return json.dumps(header, separators=(",", ":"))


class PlainWriter:
    def __init__(self) -> None:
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

    def finish(self, header: dict[str, Any], version: int) -> bytes:
        header = {"format_version": version} | header
        crc = zlib.crc32(_text(header).encode())
        for array in self.arrays.values():
            crc = zlib.crc32(array.data, crc)
        text = _text(header | {"crc32": f"{crc:08x}"})
        return safetensors.numpy.save(self.arrays, {"prunery": text})


class PlainReader:
    def __init__(self, file: Any, metadata: dict[str, Any]) -> None:
        self.file, self.header = file, dict(metadata)
        self._recorded_crc = self.header.pop("crc32", None)
        self._crc = zlib.crc32(_text(self.header).encode())

    def _read(self, name: str) -> np.ndarray:
        array = self.file.get_tensor(name)
        self._crc = zlib.crc32(array.data, self._crc)
        return array

    def check_crc(self) -> None:
        """Once every tensor is read. The first release recorded none."""
        whole = self._recorded_crc in (None, f"{self._crc:08x}")
        require(whole, "it is damaged (its checksum does not match)")

    def declared_shape(self, entry: Any) -> Any:
        """The shape of a tensor that takes more memory than it does room in the file."""
        return entry

    def get(self, name: str, entry: Any) -> np.ndarray | SparseTensor:
        if entry is None:
            return self._read(name)
        gaps, values = (self._read(f"{name}.{part}") for part in ("gaps", "values"))
        return SparseTensor.from_gaps(tuple(entry), gaps, values)
