"""A model file's size, answers and time in the engine, beside any baselines. Imports no torch."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from prunery.compress.peers import Runner
from prunery.compress.timing import processor_name, rounds_ms
from prunery.runs.report.noise import ratio_interval
from prunery_runtime.engine.engine import Engine
from prunery_runtime.graph.confidence import probabilities
from prunery_runtime.graph.model_file import ModelFile, encode_model

if TYPE_CHECKING:
    from prunery.compress.labelled import LabelledImages
    from prunery.data.split import Split

# To time a candidate, and a finished model beside its baselines.
SECONDS_ALONE, SECONDS_BESIDE = 0.4, 1.5
# Lets one runtime's threads stop spinning before the next one's turn.
_REST_SECONDS = 0.05


class Timing(TypedDict):
    latency_ms: dict[str, float]
    speedup: float
    speedup_over_int8: float | None
    speedup_intervals: dict[str, list[float]]
    processor: str
    isa: str


@dataclass(frozen=True)
class Measurement:
    """`predictions` has the classes found in each split, with the model's `outputs`, and `rounds`
    each runtime's milliseconds for an image, round by round. Ours is called "engine"."""

    engine: Engine
    file_bytes: int
    predictions: list[np.ndarray]
    outputs: list[np.ndarray]
    rounds: dict[str, list[float]]

    @property
    def probabilities(self) -> list[np.ndarray]:
        """Those that `predict` gives the classes found."""
        ending, temperature = self.engine.ending, self.engine.confidence.temperature
        return [
            probabilities(np.nan_to_num(each), ending, temperature).max(1) for each in self.outputs
        ]

    @property
    def latency_ms(self) -> float:
        return statistics.median(self.rounds["engine"])

    def timing(self, engine_ms: float | None = None) -> Timing:
        """`speedup` is against the fastest float32 baseline, and intervals are keyed "a baseline/
        another runtime". Given `engine_ms`, the others keep their measured ratios to it."""
        rounds, ours = self.rounds, engine_ms or self.latency_ms
        latency = {n: statistics.median(ms) / self.latency_ms * ours for n, ms in rounds.items()}
        dense = [name for name in rounds if name.startswith("dense")]
        int8_ms = latency.get("dense_onnxruntime_int8")
        return {
            "latency_ms": latency,
            "speedup": min(latency[name] for name in dense if not name.endswith("int8")) / ours,
            "speedup_over_int8": int8_ms and int8_ms / ours,
            "speedup_intervals": {
                f"{baseline}/{name}": ratio_interval(rounds[baseline], rounds[name])
                for baseline in dense
                for name in rounds
                if name not in dense
            },
            "processor": processor_name(),
            "isa": self.engine.isa,
        }


def measure(
    model: ModelFile,
    images: "LabelledImages | None" = None,
    splits: "Sequence[Split]" = (),
    *,
    beside: Mapping[str, Runner] | None = None,
    dense_shape: tuple[int, ...] | None = None,
    threads: int = 1,
    batch_size: int = 1,
    seconds: float | None = None,
) -> Measurement:
    """Scores it on these `splits` of the `images`, and times it in turns with those `beside` it.

    `threads` and `batch_size` are for the timing. Scoring takes as many threads as torch does.
    The dense baselines take images of `dense_shape`, if that is not the model's.
    """
    timed = engine = Engine(model, threads)
    if images and images.threads != threads:
        engine = Engine(model, images.threads)
    outputs = [images.outputs(engine, split) for split in splits] if images else []
    found = [images.likeliest(each) for each in outputs] if images else []
    ours, theirs = (
        np.random.default_rng(0).standard_normal((batch_size, *shape), np.float32)
        for shape in (timed.input_shape, dense_shape or timed.input_shape)
    )
    runners: dict[str, Runner] = {**(beside or {}), "engine": timed}
    calls = {
        n: partial(run, theirs if n.startswith("dense") else ours) for n, run in runners.items()
    }
    # A thread's own clock stops while other programs run, but misses the work of other threads,
    # which OpenVINO may use even for one.
    one_thread = threads == 1 and "dense_openvino" not in calls
    rounds = rounds_ms(
        calls,
        (SECONDS_BESIDE if beside else SECONDS_ALONE) if seconds is None else seconds,
        rest=_REST_SECONDS * (threads > 1),
        clock=time.thread_time if one_thread else time.perf_counter,
    )
    for_one = {name: [each / batch_size for each in ms] for name, ms in rounds.items()}
    return Measurement(engine, len(encode_model(model)), found, outputs, for_one)
