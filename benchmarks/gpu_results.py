"""The papers' long runs, in order, a piece at a time.

python benchmarks/gpu_results.py OUT [--minutes 9] [--items 1 2 3 4] [FLAGS for every run]

A piece stops after --minutes. Give the same command again until it prints the last result.
"""

import argparse
import signal
import subprocess
import sys
import time
from pathlib import Path

from prunery.runs.folder import RunFolder

RESNET34 = "--arch torchvision:resnet34 --small-stem --batch-size 512"
RESNET18 = "--arch timm:resnet18.a1_in1k --pretrained --small-stem --batch-size 512"
DENSE = "--epochs 100 --augment --decay 5e-4"
CUTOUT = "--regularize cutout --prune soft_filter --milestones 0.3,0.6,0.8 --gamma 0.2"
# {out} is the output folder. ResNet-34 starts from scratch unless --pretrained is added.
ITEMS = {
    1: {"resnet34-dense": f"train {RESNET34} {DENSE} --schedule cosine --warmup 0.03"}
    | {
        f"resnet34-{recipe}-{sparsity}": f"prune {RESNET34} --weights {{out}}/resnet34-dense "
        f"--recipe {recipe} --sparsity {sparsity} --epochs 75"
        for sparsity in (0.999, 0.9995)
        for recipe in ("straight-through", "iterative")
    },
    2: {
        f"resnet{depth}-{name}": f"train --arch resnet{depth} --augment --epochs 200 {flags}"
        for depth in (20, 56)
        for name, flags in (("baseline", ""), ("cutout-pruned", CUTOUT))
    },
    3: {
        "resnet18-dense": f"train {RESNET18} {DENSE} --rescale --lr 0.01 --schedule linear "
        "--warmup 0.1 --clip 10 --keep-epoch best-validation --patience 20"
    }
    | {
        f"resnet18-{recipe}": f"prune {RESNET18} --weights {{out}}/resnet18-dense "
        f"--recipe {recipe} --sparsity 0.999"
        for recipe in ("iterative", "ce-only", "bacp")
    },
    4: {
        "resnet56-filters": "prune --arch resnet56 --weights {out}/resnet56-baseline "
        "--recipe filters --keep 0.68 --round-to 4 --epochs 200"
    },
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--items", type=int, nargs="+", default=list(ITEMS), choices=ITEMS)
    arguments, flags = parser.parse_known_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    for name, line in (run for item in arguments.items for run in ITEMS[item].items()):
        folder = RunFolder(arguments.out / name)
        if not folder.finished:
            words = [word.format(out=arguments.out) for word in line.split()]
            command = [sys.executable, "-m", "prunery", *words, "--seed", "1", *flags]
            with subprocess.Popen(
                [*command, "--out", folder.path], stdout=subprocess.DEVNULL
            ) as run:
                try:
                    run.wait(deadline - time.monotonic())
                except subprocess.TimeoutExpired:
                    run.send_signal(signal.SIGINT)
            if run.returncode:
                return run.returncode
        result = folder.read_result()
        print(
            f"{name}: {result.test_accuracy:.2f}%, {result.macs / result.dense_macs:.0%} "
            f"of the MACs, {result.train_seconds / 60:.1f} min on {result.device}",
            flush=True,
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
