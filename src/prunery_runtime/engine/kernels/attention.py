"""Self-attention in float32. Lanes are queries, so its softmax needs no work across lanes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from prunery_runtime.engine.kernels.builder import (
    F32,
    I32,
    Builder,
    Count,
    Number,
    Table,
    Value,
    Values,
)
from prunery_runtime.engine.kernels.vector_math import exp
from prunery_runtime.engine.target import Target

CHANNEL = np.dtype([("out", I32), ("query", I32), ("key", I32), ("value", I32)])
KEYS_AT_ONCE = 4


@dataclass(frozen=True)
class AttentionKernel:
    """For each head and each tile of `vectors` queries: their scores against every key go to
    `scores` in the arena, become weights there, and then mix `channels` values at once."""

    channels: int
    vectors: int
    row = CHANNEL

    def widest(self, target: Target) -> int:
        return target.dense_tile[1]

    def covers(self, target: Target) -> int:
        return target.vector_bytes

    def build(
        self,
        f: Builder,
        arena: Value,
        *,
        rows: Table,
        end: Table,
        head_bytes: Count,
        token_bytes: Count,
        scores: Count,
        scale: Number,
        first: Count,
        last: Count,
        mask: Table,
    ) -> None:
        lanes, width = f.target.lanes(F32), self.vectors * f.target.vector_bytes
        across, grid = range(0, width, f.target.vector_bytes), arena + scores
        grid_end = grid + token_bytes * (width // F32.itemsize)

        def products(scalars: Values, tile: Value, sums: Values) -> Values:
            vectors = [f.load(tile + at, F32, lanes) for at in across]
            pairs = itertools.product([f.splat(f.load(at, F32), lanes) for at in scalars], vectors)
            return [a.times_plus(b, total) for (a, b), total in zip(pairs, sums, strict=True)]

        def zeros(rows: int) -> Values:
            return [f.constant(0, F32, lanes)] * (rows * self.vectors)

        def over_keys(body: Callable[[Value, Value], Value], starts: Values) -> Values:
            def one_key(line: Value, *running: Value) -> Values:
                return [body(line + at, each) for at, each in zip(across, running, strict=True)]

            return f.loop(grid, grid_end, width, one_key, starts)

        def score(head: Value, position: Value, key: Value) -> None:
            def one_channel(row: Value, *sums: Value) -> Values:
                keys = arena + row[CHANNEL, "key"] + key
                scalars = [keys + n * F32.itemsize for n in range(KEYS_AT_ONCE)]
                return products(scalars, arena + row[CHANNEL, "query"] + position, sums)

            sums = f.loop(
                head, head + head_bytes, CHANNEL.itemsize, one_channel, zeros(KEYS_AT_ONCE)
            )
            line, factor = grid + key * (width // F32.itemsize), f.splat(scale, lanes)
            for number, each in enumerate(sums):
                f.store(each * factor, line + number * f.target.vector_bytes)

        def softmax() -> Values:
            """Leaves the weights undivided, and returns what to multiply their sums by."""
            lowest = [f.constant(-3e38, F32, lanes)] * self.vectors
            peaks = itertools.cycle(
                over_keys(lambda at, top: f.load(at, F32, lanes).at_least(top), lowest)
            )

            def weigh(at: Value, total: Value) -> Value:
                # Held well above the denormals, which a product with a value could reach.
                weight = exp((f.load(at, F32, lanes) - next(peaks)).at_least(-60))
                f.store(weight, at)
                return total + weight

            return [f.constant(1, F32, lanes) / total for total in over_keys(weigh, zeros(1))]

        def mix(position: Value, factors: Values, first_row: Value) -> None:
            block = [first_row + n * CHANNEL.itemsize for n in range(self.channels)]
            values = [arena + row[CHANNEL, "value"] for row in block]

            def one_key(key: Value, line: Value, *sums: Value) -> Values:
                return [line + width, *products([each + key for each in values], line, sums)]

            _, *sums = f.loop(0, token_bytes, F32.itemsize, one_key, [grid, *zeros(self.channels)])
            places = itertools.product(block, zip(across, factors, strict=True))
            for (row, (at, factor)), total in zip(places, sums, strict=True):
                result = f.masked(total * factor, mask + position + at)
                f.store(result, arena + row[CHANNEL, "out"] + position + at)

        def one_tile(head: Value, position: Value) -> None:
            f.loop(
                0, token_bytes, KEYS_AT_ONCE * F32.itemsize, lambda key: score(head, position, key)
            )
            factors, step = softmax(), self.channels * CHANNEL.itemsize
            f.loop(head, head + head_bytes, step, lambda row: mix(position, factors, row))

        def one_head(head: Value) -> None:
            f.loop(first, last, width, lambda position: one_tile(head, position))

        f.loop(rows, end, head_bytes, one_head)
