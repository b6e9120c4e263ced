"""Peak memory and time of one streamed epoch, on a folder and on one ten times its size.

python benchmarks/streaming.py DATASET.npz SCRATCH_FOLDER
"""

import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

FLAGS = "train --arch resnet18 --image-size 112 --epochs 1 --batch-size 32 --memory-limit 0"

if __name__ == "__main__":
    with np.load(sys.argv[1]) as archive:
        images, labels = archive["x_train"][:3000], archive["y_train"][:3000]
    for count in (300, 3000):
        root = Path(sys.argv[2], str(count))
        for number in range(count):
            (root / str(labels[number])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number]).resize((320, 240)).save(
                root / f"{labels[number]}/{number}.jpg"
            )
        command = [
            sys.executable,
            "-m",
            "prunery",
            *FLAGS.split(),
            "--dataset",
            str(root),
            "--out",
            f"{root}-run",
        ]
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        seconds = usage.ru_utime + usage.ru_stime
        print(
            f"{count} images: {usage.ru_maxrss >> 10} MiB, {seconds:.0f} CPU s, status {status}",
            flush=True,
        )
