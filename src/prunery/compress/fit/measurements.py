"""Measuring `fit`'s candidates against the baseline."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunery.compress import measure
from prunery.compress.build import unshrunk
from prunery.compress.fit.starts import BASELINE
from prunery.compress.labelled import LabelledImages
from prunery.compress.peers import onnx_runtime
from prunery.compress.search.measurements import Measurements
from prunery.data.split import Split
from prunery.export.to_onnx import to_onnx
from prunery.runs.limits import Limits
from prunery.runs.report.accuracy import percent_right
from prunery.runs.result import Candidate
from prunery.train.loop import Trainer
from prunery_runtime.graph.model_file import ModelFile, encode_model

_DENSE = "dense_onnxruntime"
# A busy spell would cost a whole round, so such a timing is taken again.
_STEADY, _MOST_RETIMINGS = 1.08, 2


class AgainstBaseline(Measurements):
    """`notes` is for whatever else a resumed run must not work out again.

    Unless times must be `absolute`, each is scaled by the baseline's in the same turns, since a
    machine's speed drifts.
    """

    def __init__(self, trainer: Trainer, limits: Limits) -> None:
        super().__init__(trainer, trainer.model, np.zeros(0), True, None, limits.target)
        self.absolute = limits.max_ms is not None
        self.notes: dict[str, Any] = self.stored.setdefault("notes", {})
        self.stored["points"] = {each["name"]: each for each in self.named("") if each["settled"]}

    def adopt_baseline(self) -> None:
        """The trainer's model."""
        model, feed = self.trainer.model, self.trainer.feed
        proto = to_onnx(unshrunk(model, self.data))
        self.baseline, self.baseline_bytes = onnx_runtime(proto), proto.ByteSize()
        self.dense_found = feed.predict(model, self.data.val).numpy()
        self.baseline_accuracy = percent_right(self.data.val.labels.numpy(), self.dense_found)

    @property
    def baseline_ms(self) -> float:
        return self.notes["baseline_ms"]

    def candidate(self, name: str, settled: bool, facts: dict[str, Any]) -> Candidate:
        self._facts = facts
        return self.of(name, settled)

    def val_loss(self, model: nn.Module) -> float:
        return log_loss(self.trainer.feed.scores(model, self.data.val), self.data.val.labels)

    def costs_of(self, model: ModelFile) -> dict[str, float]:
        size = {"file_bytes": len(encode_model(model))}
        if self.board:
            return size | self.board_costs_of(model)
        return size | {"latency_ms": self._timed(model, None)[1]}

    def _record(self, name: str, settled: bool) -> dict[str, Any]:
        record = super()._record(name, settled)
        if self.board:
            # The first is the baseline's own weights, since ONNX Runtime does not run there.
            self.notes.setdefault("baseline_ms", record["latency_ms"])
        shares = record["latency_ms"] / self.baseline_ms, record["file_bytes"] / self.baseline_bytes
        loss = self.val_loss(self.trainer.model)
        return record | {"cost_kept": math.sqrt(math.prod(shares)), "val_loss": loss} | self._facts

    def _timed(self, model: ModelFile, val: Split | None) -> tuple[measure.Measurement, float]:
        timing = partial(
            measure.measure,
            model,
            beside={_DENSE: self.baseline},
            dense_shape=(3, BASELINE.side, BASELINE.side),
            seconds=2 * measure.SECONDS_ALONE,
        )
        measured = timing(LabelledImages.of_run(self.data), [val] if val else [])
        for _ in range(_MOST_RETIMINGS if self.absolute else 0):
            if _unsteadiness(measured) > _STEADY:
                measured = min(
                    measured, replace(measured, rounds=timing().rounds), key=_unsteadiness
                )
        # The calmest turns, since a busy neighbour does not slow both alike.
        ours, theirs = (min(measured.rounds[name]) for name in ("engine", _DENSE))
        usual = self.notes.setdefault("baseline_ms", theirs)
        return measured, measured.latency_ms if self.absolute else usual * ours / theirs


def _unsteadiness(measured: measure.Measurement) -> float:
    return measured.latency_ms / min(measured.rounds["engine"])


def log_loss(scores: Tensor, labels: Tensor) -> float:
    """At the temperature that suits the scores best, so that it shows what they know."""
    gains = torch.logspace(-1, 1.5, 26)
    return min(float(functional.cross_entropy(gain * scores, labels)) for gain in gains)
