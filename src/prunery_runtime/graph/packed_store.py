"""An int16 model's tensors: like bytes lie together, in streams that zlib packs and checks."""

import io
import json
import math
import zlib
from typing import Any

import numpy as np
import safetensors.numpy

from prunery_runtime.graph.checks import require
from prunery_runtime.graph.tensors import RoundedTensor, SparseTensor

# Other tensors have four bytes a value, and each of the four has a stream.
_BYTES = ("byte 0", "byte 1", "byte 2", "byte 3")
STREAMS = ("header", "gaps", "codes", "low bytes", "steps", "exponents", *_BYTES)
MAX_HEADER_BYTES = 16 << 20
# Real weights pack by a third or so. A file unpacks to at most the sum of these.
_UNPACKED_BYTES_ALLOWED, _UNPACKED_TIMES_THE_FILE = 32 << 20, 32


def _most_unpacked(packed_bytes: int) -> int:
    return _UNPACKED_BYTES_ALLOWED + _UNPACKED_TIMES_THE_FILE * packed_bytes


def _packed(stream: bytes) -> bytes:
    """Weights have no repeats to find, and the search costs bits; the other streams have."""
    packers = (zlib.compressobj(9, memLevel=9, strategy=s) for s in (zlib.Z_HUFFMAN_ONLY, 0))
    tried = list(packers)[: 1 if len(stream) > 1 << 18 else 2]
    return min((packer.compress(stream) + packer.flush() for packer in tried), key=len)


class PackedWriter:
    def __init__(self) -> None:
        self.streams = {name: io.BytesIO() for name in STREAMS}

    def write(self, stream: str, array: np.ndarray) -> None:
        self.streams[stream].write(array.tobytes())

    def put(self, _name: str, tensor: Any) -> list[Any]:
        """What the header must say for `get` to find the tensor."""
        if not isinstance(tensor, RoundedTensor):
            tensor = np.asarray(tensor)
            words = np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).view(np.uint8)
            for stream, part in zip(_BYTES, words.reshape(-1, 4).T, strict=True):
                self.write(stream, part)
            return [list(tensor.shape), tensor.dtype.name]
        gaps, codes = tensor.gaps(np.uint8), tensor.codes()
        self.write("gaps", gaps)
        self.write("steps", tensor.steps)
        self.write("codes", (codes >> (tensor.bits - 8)).astype(np.int8))
        self.write("low bytes", codes.astype(np.uint8)[: None if tensor.bits > 8 else 0])
        return [list(tensor.shape), tensor.bits, len(gaps)]

    def finish(self, header: dict[str, Any], version: int) -> bytes:
        self.streams["header"].write(json.dumps(header, separators=(",", ":")).encode())
        streams = [stream.getvalue() for stream in self.streams.values()]
        packed = b"".join(map(_packed, streams))
        require(len(streams[0]) <= MAX_HEADER_BYTES, "its header is over 16 MiB")
        require(sum(map(len, streams)) <= _most_unpacked(len(packed)), "it packs too tightly")
        metadata = {"prunery": json.dumps({"format_version": version})}
        return safetensors.numpy.save({"packed": np.frombuffer(packed, np.uint8)}, metadata)


class PackedReader:
    def __init__(self, file: Any, _metadata: dict[str, Any]) -> None:
        rest = file.get_tensor("packed").tobytes()
        room, self.streams = _most_unpacked(len(rest)), {}
        for name in STREAMS:
            unpacker = zlib.decompressobj()
            try:
                stream = unpacker.decompress(
                    rest, 1 + (MAX_HEADER_BYTES if name == "header" else room)
                )
            except zlib.error as error:
                raise ValueError(f"it is damaged ({error})") from None
            require(unpacker.eof, "it is cut short, or unpacks to more than the limit")
            self.streams[name], rest = io.BytesIO(stream), unpacker.unused_data
            room = max(0, room - len(stream))
        self.header = json.load(self.streams["header"])

    def read(self, stream: str, count: int, kind: type = np.uint8) -> np.ndarray:
        content = self.streams[stream].read(count)
        require(len(content) == count, "it holds less than its header says")
        return np.frombuffer(content, kind)

    def declared_shape(self, entry: Any) -> Any:
        return entry[0]

    def get(self, _name: str, entry: Any) -> np.ndarray | SparseTensor:
        shape, kind = tuple(entry[0]), entry[1]
        require(kind in (8, 16, "float32", "int32"), "a tensor's type is unknown")
        if isinstance(kind, str):
            words = np.stack([self.read(stream, math.prod(shape)) for stream in _BYTES], 1)
            return words.view(np.dtype(kind).newbyteorder("<")).reshape(shape)
        gaps = self.read("gaps", entry[2])
        codes = self.read("codes", int(np.count_nonzero(gaps != 255)), np.int8)
        if kind == 16:
            codes = codes.astype(np.int16) << 8 | self.read("low bytes", len(codes))
        coded = SparseTensor.from_gaps(shape, gaps, codes)
        return RoundedTensor.decoded(coded, self.read("steps", shape[0]), int(kind))
