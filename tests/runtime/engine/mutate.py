"""Runs mutated model files between guard pages. A stray access kills this process."""

import ctypes
import json
import mmap
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors.numpy

from prunery import Engine, PruneryError
from prunery.compress.peers import onnx_runtime
from prunery.export.to_onnx import to_onnx
from prunery_runtime.engine.running import loaded
from prunery_runtime.graph.model_file import FORMAT_VERSION, read_model
from prunery_runtime.graph.packed_store import STREAMS, PackedReader, PackedWriter

ODD_VALUES = [-1, 0, 1, 2, 3, 5, 17, 255, 2**31, 10**30, 1.5, float("nan"), True, None, "x", [], {}]
GUARD = 1 << 31


def guarded_arena(count):
    """With as much forbidden memory on each side as a 32-bit offset can reach."""
    size = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = (
        libc.mmap(None, ctypes.c_size_t(2 * GUARD + size), 0, flags, -1, ctypes.c_long(0)) + GUARD
    )
    assert libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), 3) == 0
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(start + size - count))


def slots(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from slots(value[key])


def mutated(path, draw):
    raw = bytearray(path.read_bytes())
    kind = draw.random()
    if kind < 0.1:
        raw[draw.randrange(len(raw))] = draw.randrange(256)
        return raw[: draw.choice([len(raw), draw.randrange(len(raw))])]
    with safetensors.safe_open(path, "np") as file:
        header, arrays = json.loads(file.metadata()["prunery"]), safetensors.numpy.load_file(path)
        # As in the first release's files; or else every mutant would stop at the checksum.
        header.pop("crc32", None)
        if packed := "nodes" not in header:
            reader = PackedReader(file, header)
            header = reader.header
            arrays = {n: np.frombuffer(reader.streams[n].read(), np.uint8) for n in STREAMS[1:]}
    if kind < 0.3 and arrays:
        name = draw.choice(sorted(arrays))
        array = arrays[name].copy()
        array.ravel()[: draw.randrange(3)] = draw.choice([0, 1, 100, 254])
        arrays[name] = draw.choice([array, array, array[1:], array.astype(np.int32), array[None]])
    else:
        places = list(slots(header))
        numbers = [(holder, key) for holder, key in places if type(holder[key]) is int]
        holder, key = draw.choice(numbers if kind < 0.7 else places)
        holder[key] = (
            holder[key] + draw.choice([-1, 1, 2]) if kind < 0.7 else draw.choice(ODD_VALUES)
        )
    if not packed:
        return safetensors.numpy.save(arrays, {"prunery": json.dumps(header)})
    writer = PackedWriter()
    for name, array in arrays.items():
        writer.write(name, array)
    return writer.finish(header, FORMAT_VERSION)


def outcome(path):
    try:
        engine = Engine(path, 2)
    except PruneryError:
        return "refused"
    images = np.random.default_rng(0).standard_normal((3, *engine.input_shape), np.float32)
    actual, expected = engine(images), onnx_runtime(to_onnx(read_model(path)))(images)
    if read_model(path).ranges:
        # Changed ranges change the answer, so only staying within the arena is checked.
        return "ran in int16"
    scale = np.abs(expected).max()
    if not scale < 1e4:
        return "overflowed"
    np.testing.assert_allclose(actual, expected, atol=1e-3 * max(scale, 1))
    return "right"


if __name__ == "__main__":
    loaded.new_arena = guarded_arena
    draw, counts = random.Random(0), Counter()
    for original in sorted(Path().glob("*.prunery")):
        assert outcome(original) in ("right", "ran in int16")
        for _ in range(int(sys.argv[1])):
            Path("mutant").write_bytes(mutated(original, draw))
            counts[outcome("mutant")] += 1
    print(json.dumps(counts))
