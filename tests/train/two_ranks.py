"""Run under torchrun: every recipe, whole and interrupted, noting what each rank ends with."""

import json
import sys
from pathlib import Path

from torch import distributed

from prunery.cli.main import main
from prunery.compress import measure
from prunery.importers.models.weights import state_digest
from prunery.train.hardware import join_ranks
from prunery.train.loop import Trainer
from prunery.train.step import TrainingStep

FLAGS = {
    "magnitude": "--recipe iterative --sparsity 0.75",
    "snip-it": "--recipe bacp --pretrained-loss-weight 0 --criterion snip-it --sparsity 0.75",
    "wanda": "--recipe ce-only --criterion wanda --sparsity 0.75",
    "default": "--sparsity 0.75",
    "filters": "--recipe filters",
}

if __name__ == "__main__":
    join_ranks("gloo")
    measure.SECONDS_BESIDE = 0
    notes, steps = {"writes": 0, "digests": []}, []
    run_stage, step, rename = Trainer.run_stage, TrainingStep.__call__, Path.replace

    def noting_stage(self, *arguments):
        run_stage(self, *arguments)
        notes["digests"].append(state_digest(self.model.state_dict()))

    def counting_rename(path, target):
        # Every rank checks the model through a temporary file of its own, elsewhere.
        notes["writes"] += Path(target).resolve().is_relative_to(Path.cwd())
        return rename(path, target)

    def failing_step(self, *arguments):
        steps.append(None)
        if len(steps) == 35:
            raise KeyboardInterrupt
        step(self, *arguments)

    Trainer.run_stage, Path.replace = noting_stage, counting_rename
    for name, flags in FLAGS.items():
        assert main([*sys.argv[1:], *flags.split(), "--out", name]) == 0
    refit = "--optimizer adamw --weights default/stages/dense.safetensors --sparsity 0.75"
    assert main([*sys.argv[1:], *refit.split(), "--dense-epochs", "0", "--out", "refit"]) == 0
    TrainingStep.__call__ = failing_step
    for status in (130, 0):
        assert main([*sys.argv[1:], *FLAGS["snip-it"].split(), "--out", "resumed"]) == status
    Path(f"rank{distributed.get_rank()}.json").write_text(json.dumps(notes))
    distributed.barrier()
    distributed.destroy_process_group()
