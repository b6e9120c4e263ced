"""ResNet-50 at keep=0.5 in ONNX Runtime, beside Torch-Pruning's result (pip install torch-pruning).

Both go through the same exporter. Speed does not depend on the weights, which are random.
"""

import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch_pruning
import torchvision

import prunery
from prunery.compress.peers import onnx_runtime
from prunery.compress.timing import interleaved_ms, processor_name
from prunery.export.to_onnx import to_onnx
from prunery_runtime.graph.model_file import read_model


def main() -> None:
    image, dense = torch.randn(1, 3, 224, 224), torchvision.models.resnet50().eval()
    ours, theirs = copy.deepcopy(dense), copy.deepcopy(dense)
    prunery.prune_filters(ours, image, keep=0.5)
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    torch_pruning.pruner.BasePruner(
        theirs, image, importance, pruning_ratio=0.5, ignored_layers=[theirs.fc]
    ).step()
    calls, macs = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in {"dense": dense, "prunery": ours, "Torch-Pruning": theirs}.items():
            file = read_model(prunery.save(model, image, Path(scratch, name)))
            calls[name], macs[name] = (
                partial(onnx_runtime(to_onnx(file)), image.numpy()),
                file.graph.macs(),
            )
    times = interleaved_ms(calls, 10)
    print(processor_name())
    for name, ms in times.items():
        print(f"{name}: {ms:.2f} ms, {times['dense'] / ms:.2f}x, {macs[name]:,} MACs")


if __name__ == "__main__":
    main()
