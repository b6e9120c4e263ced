"""The trainer's model as its run would deliver it, and the figures that a budget is judged by."""

from dataclasses import dataclass

import numpy as np

from prunery.compress.build import build_for_run
from prunery.compress.labelled import LabelledImages
from prunery.compress.measure import measure
from prunery.runs.report.accuracy import Change, class_table, percent_right, worst_class_drop
from prunery.runs.result import Measured
from prunery.train.loop import Trainer
from prunery_runtime.graph.model_file import ModelFile, write_model
from prunery_runtime.graph.shrink import ignores_input


@dataclass(frozen=True)
class Candidates:
    """Measures the trainer's model, on one rank. `dense_found` has the answers to compare with."""

    trainer: Trainer
    dense_found: np.ndarray
    quantized: bool

    def keep(self, stage: str) -> Measured:
        """Build the file that would be delivered, keep it beside the stage, and measure it."""
        built = build_for_run(self.trainer.model, self.trainer.feed.data, int16=self.quantized)
        measured = self.measure(built.model, len(self.dense_found))
        if ignores_input(built.float32.graph):
            measured["fault"] = "No path is left from the image to the answer."
        elif built.refusal:
            measured["fault"] = str(built.refusal)
        else:
            write_model(built.model, self.trainer.folder.stage_model(stage))
        return measured

    def measure(self, model: ModelFile, most_images: int) -> Measured:
        data = self.trainer.feed.data
        some = data.val.spread(most_images)
        val = data.val.select(some)
        measured = measure(model, LabelledImages.of_run(data), [val])
        labels, (found,) = val.labels.numpy(), measured.predictions
        table = class_table(data.classes, labels, found, self.dense_found[some.numpy()])
        change = Change.of(table)
        return Measured(
            file_bytes=measured.file_bytes,
            latency_ms=measured.latency_ms,
            val_accuracy=percent_right(labels, found),
            drop=change.drop,
            drop_error=change.error,
            class_drop=worst_class_drop(table),
        )
